"""TorchIO's loaders through wrap, against the same loaders unwrapped."""

import copy
import multiprocessing
import pickle
import sys
import types
from collections import Counter

import numpy as np
import pytest
import torch
import torchio as tio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset

import gpuload
from gpuload.primitives.collate import tensors_in
from tests.interop.torchio.scans import oblique, phantom
from tests.support import assert_identical, numpy

COUNT = 5
SHAPE = (12, 11, 10)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subjects")
    for number in range(COUNT):
        subject = phantom(number, (14 + number, 13, 12), oblique(number % 2), np.int16, channels=1)
        subject.t1.save(folder / f"t1_{number}.nii.gz")
        subject.parts.save(folder / f"parts_{number}.nii.gz")
    return [(folder / f"t1_{number}.nii.gz", folder / f"parts_{number}.nii.gz") for number in range(COUNT)]


@pytest.fixture
def subjects(paths):
    return [
        tio.Subject(
            t1=tio.ScalarImage(t1), parts=tio.LabelMap(parts), number=i, site=f"site {i}", scores=[i, 0.5], w=np.eye(2)
        )
        for i, (t1, parts) in enumerate(paths)
    ]


def fixed(*more):
    return tio.Compose([tio.ToCanonical(), tio.CropOrPad(SHAPE), tio.ZNormalization(), *more])


def of_dataset(subjects, transform, kind=tio.SubjectsLoader, **options):
    return kind(tio.SubjectsDataset(subjects, transform), **{"batch_size": 2} | options)


def of_queue(subjects, transform, sampler=None, length=7, count=3, kind=tio.SubjectsLoader, batch_size=4, **options):
    dataset = tio.SubjectsDataset(subjects, transform)
    return kind(tio.Queue(dataset, length, count, sampler or tio.UniformSampler(5), **options), batch_size=batch_size)


def assert_alike(ours, theirs, values=True):
    """The same classes, keys, shapes and types all the way down, and with `values`, the same values."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_alike(ours[key], theirs[key], values)
    elif isinstance(theirs, torch.Tensor | np.ndarray):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if values:
            np.testing.assert_allclose(numpy(ours), numpy(theirs), atol=2e-5)
    elif isinstance(theirs, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_alike(mine, other, values)
    else:
        assert not values or ours == theirs


def assert_fused(loader, fallbacks=0):
    assert "TorchIO's reader" in str(loader.plan)
    assert len(loader.plan.fallbacks) == fallbacks


def assert_patches_are_cut_from(batch, wholes):
    for row, (number, location) in enumerate(zip(batch["number"].tolist(), batch["location"].tolist(), strict=True)):
        patch = tio.UniformSampler(np.subtract(location[3:], location[:3]).tolist()).extract_patch(
            wholes[number], location[:3]
        )
        for name in ("t1", "parts"):
            assert_alike(batch[name]["data"][row], patch[name].data)
            np.testing.assert_allclose(numpy(batch[name]["affine"][row]), patch[name].affine, atol=1e-9)
            assert batch[name]["path"][row] == patch[name]["path"]


def doubled(subject):
    assert isinstance(subject.parts, tio.LabelMap) and subject.t1.path.exists() and not subject.t1.data.is_cuda
    subject.add_image(tio.ScalarImage(tensor=subject.t1.data * 2, affine=subject.t1.affine, gain=2), "twice")
    return subject


STEPS = {
    "none": ([], 0),
    "translated": ([tio.RandomFlip(1, 1), tio.OneHot(4)], 0),
    "TorchIO's own": ([tio.Mask("parts"), tio.RandomFlip(1, 1)], 1),
    "the user's own": ([tio.RandomFlip(1, 1), doubled, tio.RandomFlip(1, 1, include=["twice"])], 1),
    "one of": ([tio.OneOf({tio.Lambda(torch.neg, [tio.INTENSITY]): 1, tio.RandomNoise(): 0})], 1),
}


@settings(max_examples=25, phases=[Phase.generate])
@given(
    steps=st.sampled_from(sorted(STEPS)),
    kind=st.sampled_from([tio.SubjectsLoader, DataLoader]),
    holder=st.sampled_from(["dataset", "subset", "concat", "two recipes"]),
    order=st.none() | st.lists(st.integers(0, 2), min_size=1, max_size=5),
    options=st.fixed_dictionaries({"batch_size": st.integers(1, 3), "drop_last": st.booleans()}),
    wishes=st.sampled_from([{}, {"meta": False}, {"vram_budget": 0, "host_budget": 0}]),
)
def test_a_wrapped_dataset_gives_the_same_batches(device, subjects, steps, kind, holder, order, options, wishes):
    dataset = tio.SubjectsDataset(subjects, recipe := fixed(*STEPS[steps][0]))
    dataset = {
        "dataset": dataset,
        "subset": Subset(dataset, [4, 0, 2]),
        "concat": ConcatDataset([tio.SubjectsDataset(subjects[3:], recipe), dataset]),
        "two recipes": ConcatDataset([tio.SubjectsDataset(subjects[3:], copy.deepcopy(recipe)), dataset]),
    }[holder]
    loader = kind(dataset, sampler=order, **options)
    wrapped = gpuload.wrap(loader, device=device, **wishes)
    assert len(wrapped) == len(loader)
    for _ in range(2):
        ours = list(wrapped)
        assert_alike(ours, list(loader))
        assert {tensor.device.type for tensor in tensors_in(ours)} <= {torch.device(device).type}
    assert_fused(wrapped, STEPS[steps][1] * (2 if holder == "two recipes" else 1))
    assert not any("data" in subject.t1 for subject in subjects)


SAMPLERS = [
    tio.UniformSampler((5, 4, 3)),
    tio.LabelSampler(4),
    tio.LabelSampler(4, "parts", {0: 1, 1: 2}),
    tio.WeightedSampler(4, "parts"),
]


@settings(max_examples=25, phases=[Phase.generate])
@given(
    steps=st.sampled_from(sorted(STEPS)),
    sampler=st.sampled_from(SAMPLERS),
    kind=st.sampled_from([tio.SubjectsLoader, DataLoader]),
    sizes=st.fixed_dictionaries(
        {"length": st.integers(4, 20), "count": st.integers(1, 4), "batch_size": st.integers(1, 5)}
    ),
    own_count=st.none() | st.integers(1, 4),
    stops=st.lists(st.integers(1, 30), min_size=3, max_size=3),
)
def test_a_wrapped_queue_gives_the_same_patches_in_order(
    device, subjects, steps, sampler, kind, sizes, own_count, stops
):
    subjects, recipe = copy.deepcopy(subjects), fixed(*STEPS[steps][0])
    for subject in subjects if own_count else ():
        subject["num_samples"] = 1 + (own_count + subject.number) % 3
        subject.update_attributes()
    unshuffled = {"shuffle_subjects": False, "shuffle_patches": False, "kind": kind}
    loader, twin = (of_queue(subjects, recipe, sampler, **sizes, **unshuffled) for _ in range(2))
    wrapped, wholes = gpuload.wrap(twin, device=device), [recipe(subject) for subject in subjects]
    assert len(wrapped) == len(loader)
    for stop in stops:  # An epoch that is cut short goes on in the next.
        for _, ours, theirs in zip(range(stop), wrapped, loader, strict=False):
            assert_alike(ours, theirs, values=False)
            assert ours["number"].tolist() == theirs["number"].tolist()
            assert {tensor.device.type for tensor in tensors_in(ours)} == {torch.device(device).type}
            assert_patches_are_cut_from(ours, wholes)
    assert_fused(wrapped, STEPS[steps][1])


def numbers(loader, epochs=1):
    return [number for _ in range(epochs) for batch in loader for number in batch["number"].tolist()]


def test_shuffling_mixes_subjects_as_far_as_the_queue_reaches(subjects):
    def neighbours(loader):
        order = np.array(numbers(loader, 12))
        assert max(Counter(order.tolist()).values()) - min(Counter(order.tolist()).values()) <= 12
        return (order[1:] == order[:-1]).mean()

    for length in (6, 13, 30):
        theirs = neighbours(of_queue(subjects, None, length=length, count=6))
        assert neighbours(gpuload.wrap(of_queue(subjects, None, length=length, count=6))) == pytest.approx(
            theirs, abs=0.1
        )


@pytest.mark.parametrize("sampler", [*SAMPLERS, tio.LabelSampler(4, "regions", {2: 1, 0: 3})], ids=type)
def test_locations_have_torchios_distribution(sampler):
    subject = phantom(3, (9, 8, 7), channels=1)
    subject.add_image(tio.OneHot()(subject.parts), "regions")

    def starts(loader):
        return Counter(tuple(corner) for batch in loader for corner in batch["location"][:, :3].tolist())

    ours = starts(gpuload.wrap(of_queue([subject], None, sampler, 4000, 4000, batch_size=500)))
    if type(sampler) is tio.UniformSampler:
        chances = np.ones(np.subtract(subject.spatial_shape, sampler.patch_size) + 1)
    else:
        chances = sampler.process_probability_map(sampler.get_probability_map(subject), subject)[2:, 2:, 2:]
    possible = [tuple(start) for start in np.argwhere(chances).tolist()]
    assert set(ours) <= set(possible)
    assert stats.chisquare([ours[s] for s in possible], chances[chances > 0] / chances.sum() * 4000).pvalue > 1e-3


def augmented():
    return fixed(tio.RandomFlip(), tio.RandomAffine(), tio.RandomBiasField(), tio.RandomNoise())


def test_a_subjects_patches_share_one_draw_and_each_epoch_has_another(device, subjects):
    wrapped = gpuload.wrap(of_queue(subjects[:1], augmented(), tio.LabelSampler(9), 6, 6, batch_size=6), device=device)
    canvases = []
    for batch in (batch for _ in range(2) for batch in wrapped):
        canvas = np.full(SHAPE, np.nan)
        for row, (x, y, z, *end) in enumerate(batch["location"].tolist()):
            patch, part = numpy(batch["t1"]["data"][row, 0]), canvas[x : end[0], y : end[1], z : end[2]]
            assert np.array_equal(part[~np.isnan(part)], patch[~np.isnan(part)])
            assert batch["parts"]["data"][row, 0, 4, 4, 4] > 0
            part[:] = patch
        canvases.append(canvas)
    assert (canvases[0] != canvases[1])[3:9, 2:9, 1:9].all()
    assert_fused(wrapped)


def test_a_seed_decides_all_batches_in_every_tier(device, subjects, tmp_path):
    def run(seed, **options):
        torch.seed()
        wrapped = gpuload.wrap(
            of_queue(subjects, augmented(), tio.LabelSampler(5)), seed=seed, device=device, **options
        )
        return [(batch["t1"]["data"], batch["location"], batch["site"]) for _ in range(2) for batch in wrapped], wrapped

    first, none = run(1)[0], {"vram_budget": 0, "host_budget": 0}
    for options in ({}, {"vram_budget": 0}, none, none | {"cache_dir": tmp_path}):
        assert_identical(run(1, **options)[0], first)
    again, from_disk = run(1, cache_dir=tmp_path)
    assert_identical(again, first)
    assert from_disk.cache.stats().decoded == 0
    assert [sites for *_, sites in run(2)[0]] != [sites for *_, sites in first]


def test_a_subject_sampler_decides_the_subjects(subjects):
    def run(wrap):
        sampler = DistributedSampler(subjects[:4], 2, 1)
        loader = wrap(of_queue(subjects, None, length=6, subject_sampler=sampler, shuffle_subjects=False))
        return [sampler.set_epoch(epoch) or sorted(numbers(loader)) for epoch in range(4)]

    assert run(gpuload.wrap) == run(lambda loader: loader)


def test_a_queues_iterator_has_a_length(subjects):
    assert len(iter(gpuload.wrap(of_queue(subjects, None)))) == len(iter(of_queue(subjects, None)))


def test_setting_the_epoch_repeats_no_draw_of_a_queue(subjects):
    wrapped, seen = gpuload.wrap(of_queue(subjects, tio.RandomNoise())), []
    for epoch in range(4):
        wrapped.set_epoch(epoch)
        seen += [numpy(batch["t1"]["data"]) for batch in wrapped]
    patches = np.concatenate(seen)
    assert len(np.unique(patches, axis=0)) >= len(patches) - 1  # Two patches of one draw may coincide.


def test_files_are_read_once(subjects):
    wrapped = gpuload.wrap(of_queue(subjects, augmented()))
    numbers(wrapped, 3)
    assert wrapped.cache.stats().decoded == COUNT


def test_changes_between_epochs_are_followed():
    subjects = [phantom(number, SHAPE) for number in range(3)]
    loader = of_dataset(subjects, tio.Compose([tio.OneOf([clamp := tio.Clamp(0, 300)])]))
    wrapped = gpuload.wrap(loader)
    for change in (
        lambda: setattr(clamp, "out_max", 100),
        lambda: loader.dataset.set_transform(tio.Clamp(-50)),
        lambda: subjects[0].t1.data.neg_(),
        lambda: subjects[1].t1.set_data(subjects[1].t1.data + 5),
        lambda: subjects[2].update(age=3),
        lambda: subjects.append(phantom(7, SHAPE)),
    ):
        list(wrapped)
        change()
        assert_alike(list(wrapped), list(loader))


@pytest.mark.parametrize("options", [{}, {"cache": False}])
def test_a_queue_follows_a_new_recipe(subjects, options):
    wrapped = gpuload.wrap(of_queue(subjects, None, length=15, batch_size=5), **options)
    for highest in (300, 100):
        list(wrapped)
        wrapped.dataset.subjects_dataset.set_transform(tio.Clamp(-2000, highest))
        assert max(batch["t1"]["data"].max() for batch in wrapped) == highest


def test_a_queues_first_workers_do_not_outlive_their_recipe(subjects):
    others = set(multiprocessing.active_children())
    wrapped = gpuload.wrap(of_queue(subjects, None, length=15, num_workers=1))
    list(wrapped)
    assert set(multiprocessing.active_children()) <= others
    wrapped.dataset.subjects_dataset.set_transform(doubled)
    assert all("twice" in batch for batch in wrapped)
    assert "workers run doubled" in str(wrapped.plan)


@pytest.mark.parametrize("step", [tio.RandomAffine(), tio.RandomElasticDeformation(max_displacement=1)], ids=type)
def test_a_warp_of_images_that_differ_in_shape_raises_torchios_error(step):
    subject = tio.Subject(t1=phantom().t1, parts=phantom(shape=SHAPE).parts)
    with pytest.raises(RuntimeError, match="More than one value"):
        next(iter(gpuload.wrap(of_dataset([subject], step))))


def test_the_loop_owns_its_batches(subjects):
    wrapped = gpuload.wrap(loader := of_dataset(subjects, fixed()))
    for batch in wrapped:
        batch["t1"]["data"].zero_()
        batch["t1"]["affine"][:] = 0
        batch["scores"][0].clear()
    assert_alike(list(wrapped), list(loader))
    assert_alike(list(pickle.loads(pickle.dumps(wrapped))), list(loader))


def test_subjects_that_gpuload_refuses_are_left_to_torchio(device):
    subjects = [phantom(number, SHAPE) for number in range(3)]
    subjects[1].t1.data[0, 0, 0, 0] = np.nan
    for build in (of_dataset, lambda *given: of_queue(*given, shuffle_subjects=False, shuffle_patches=False, length=9)):
        with pytest.warns(UserWarning, match="made by the original dataset"):
            ours = list(gpuload.wrap(build(subjects, tio.RandomAffine(0, 0)), device=device))
        assert_alike(ours, list(build(subjects, tio.RandomAffine(0, 0))), values=False)
        assert {tensor.device.type for tensor in tensors_in(ours)} == {torch.device(device).type}


def test_a_subject_with_no_centre_raises_torchios_error():
    subject = phantom()
    subject.parts.data.zero_()
    with pytest.raises(RuntimeError, match="Empty probability map"):
        next(iter(gpuload.wrap(of_queue([subject], None, tio.LabelSampler(4)))))


def test_extra_keys_of_images_go_where_torchio_takes_them(paths):
    subjects = [tio.Subject(t1=tio.ScalarImage(t1, echo=4.5)) for t1, _ in paths]
    for size in (30, 5):
        assert_alike(list(gpuload.wrap(loader := of_dataset(subjects, tio.CropOrPad(size)))), list(loader))
    assert_alike(list(gpuload.wrap(of_queue(subjects, None))), list(of_queue(subjects, None)), values=False)


def above_a_quantile(tensor):
    return torch.from_numpy(tensor.numpy() > np.quantile(tensor.numpy(), 0.7))


@pytest.mark.parametrize(("mask", "fallbacks"), [(lambda x: x > x.float().mean(), 0), (above_a_quantile, 2)])
def test_a_mask_function_is_fused_if_it_can_be(device, subjects, mask, fallbacks):
    first, last = tio.RescaleIntensity(masking_method=mask), tio.ZNormalization(mask)
    loader = of_dataset(subjects, tio.Compose([first, tio.CropOrPad(SHAPE), tio.RandomFlip(1, 1), last]))
    assert_alike(list(wrapped := gpuload.wrap(loader, device=device)), list(loader))
    assert_fused(wrapped, fallbacks)


def read_negated(path):
    image = tio.ScalarImage(path)
    return -image.data, image.affine


def test_a_reader_of_your_own_is_cached_once_it_is_marked(paths):
    for reader in (read_negated, gpuload.deterministic(read_negated)):
        loader = of_dataset([tio.Subject(t1=tio.ScalarImage(t1, reader=reader)) for t1, _ in paths], fixed())
        assert_alike(list(wrapped := gpuload.wrap(loader)), list(loader))
        assert ("gpuload.deterministic" in str(wrapped.plan)) == (reader is read_negated)


def unseen_key(subjects):
    subjects[0]["late"] = 1
    return of_queue(subjects, None)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda subjects: of_dataset(subjects, None, collate_fn=tio.utils.history_collate), "history"),
        (lambda subjects: of_dataset(subjects, None, batch_size=None), "single subjects"),
        (lambda subjects: of_queue(subjects, None, type("Mine", (tio.UniformSampler,), {})(4)), "no Mine"),
        (lambda subjects: of_queue(subjects, doubled, num_workers=1, start_background=False), "workers run doubled"),
        (unseen_key, "update_attributes"),
    ],
)
def test_what_gpuload_cannot_be_sure_of_is_passed_through(subjects, build, reason):
    plan = str(gpuload.wrap(build(subjects)).plan)
    assert reason in plan
    assert "__getitem__ is pure" not in plan


def test_further_steps_know_a_label_by_its_class(subjects):
    turn = gpuload.transforms.Rotated(("t1", "parts"), (0.3, 0, 0))
    for batch in gpuload.wrap(of_queue(subjects, fixed()), transform=turn):
        assert set(batch["parts"]["data"].unique().tolist()) <= {0, 1, 2, 3}


def test_further_steps_act_on_the_images_by_name(subjects):
    loader = of_dataset(subjects, fixed())
    for ours, theirs in zip(
        gpuload.wrap(loader, transform=gpuload.transforms.ShiftIntensityd("t1", 3)), loader, strict=True
    ):
        theirs["t1"]["data"] += 3
        assert_alike(ours, theirs)


@pytest.mark.parametrize("kind", [tio.SubjectsLoader, DataLoader])
def test_a_grid_sampler_and_its_aggregator_are_exact(device, subjects, kind):
    subject = fixed()(subjects[0])
    sampler = tio.GridSampler(subject, 6, 2)
    aggregator = tio.GridAggregator(sampler)
    for batch in gpuload.wrap(kind(sampler, batch_size=4), device=device):
        assert batch["t1"]["data"].device.type == torch.device(device).type
        aggregator.add_batch(batch["t1"]["data"], batch["location"])
    assert torch.equal(aggregator.get_output_tensor(), subject.t1.data)


@pytest.mark.cuda
def test_a_long_queue_waits_in_host_memory(gpu, subjects):
    def run(length):
        loader = gpuload.wrap(of_queue(subjects, fixed(), length=length), seed=0, device="cuda")
        return [batch["t1"]["data"] for batch in loader]

    batches = run(10**9)
    assert all(batch.is_cuda for batch in batches)
    assert_identical(batches, run(15))


@pytest.mark.cuda
def test_patches_are_ready_on_whichever_stream_asks(subjects):
    expected = [batch["t1"]["data"].cpu() for batch in gpuload.wrap(of_queue(subjects, augmented()), seed=0)]
    batches = iter(gpuload.wrap(of_queue(subjects, augmented()), seed=0))
    seen = []
    for _ in expected:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            seen.append((stream, next(batches)["t1"]["data"]))
    torch.cuda.synchronize()
    assert_identical([batch.cpu() for _, batch in seen], expected)


@pytest.mark.cuda
def test_the_batches_of_torchio_2_are_moved(monkeypatch):
    """TorchIO 2 cannot be installed beside 1.2, so these classes have its layout."""
    module = types.ModuleType("torchio.data.batch")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    images, subjects = (type(name, (), {"__module__": module.__name__}) for name in ("ImagesBatch", "SubjectsBatch"))

    def collate(rows):
        batch, t1 = subjects(), images()
        t1._data, batch._images = torch.stack(rows), {"t1": t1}
        return batch

    [batch] = gpuload.wrap(DataLoader(list(torch.ones(2, 1, 3, 3, 3)), 2, collate_fn=collate), device="cuda")
    assert type(batch) is subjects and batch._images["t1"]._data.is_cuda
