"""`wrap` never changes how a script trains. The oracle is the same script without it."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import monai.data as D
import monai.transforms as M
import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch.utils import data as torch_data

import gpuload
from gpuload import transforms as T
from tests.loader import scripts
from tests.loader.scripts import observed, repeats
from tests.support import save_nifti, volume
from tests.wrapping import assert_alike, ids_of


def one_of(parts):
    return st.sampled_from(sorted(parts))


def some_of(parts):
    return st.lists(one_of(parts), unique=True, max_size=3)


WORKERS = {"none": {}, "new": {"num_workers": 1}, "persistent": {"num_workers": 1, "persistent_workers": True}}


@settings(max_examples=60, phases=[Phase.generate])
@given(
    dataset=one_of(scripts.DATASETS),
    in_files=st.booleans(),
    own_step=st.booleans(),
    order=one_of(scripts.ORDERS),
    collate=one_of(scripts.COLLATES),
    workers=st.sampled_from(["none", "none", "none", "new", "persistent"]),
    between=some_of(scripts.BETWEEN_EPOCHS),
    within=some_of(scripts.WITHIN_EPOCHS),
    trainer=one_of(scripts.TRAINERS),
    budget=st.sampled_from([None, 0, "1GB"]),
)
def test_a_wrapped_script_trains_as_it_did(
    dataset, in_files, own_step, order, collate, workers, between, within, trainer, budget
):
    assume(order != "one by one" or (collate != "monai" and trainer != "under_accelerate"))
    assume(order != "one buffer" or (workers == "none" and trainer != "under_accelerate"))
    # Which samples a short epoch has, and which get a change within it, is up to the shuffle.
    assume(order != "shuffled" or not (within or trainer == "impatient_loop"))
    # Workers that run ahead read a file at a time of their own, and one recipe's seed does not fix another's draws.
    assume(
        workers != "persistent"
        or trainer not in ("impatient_loop", "lightning_trainer")
        or "rewrite_an_image" not in between
    )
    # A change to a sample that a half-filled cache of MONAI's holds takes effect only under wrap.
    assume(dataset != "half cached" or not {"relabel", "rewrite_an_image"} & set(between))

    def run(wrap):
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            data = scripts.samples(Path(folder), in_files)
            made = scripts.DATASETS[dataset](data, partial(scripts.recipe, in_files, own_step))
            loader = D.DataLoader(made, **scripts.ORDERS[order](), **scripts.COLLATES[collate](), **WORKERS[workers])
            changes = (
                [scripts.BETWEEN_EPOCHS[name] for name in between],
                [scripts.WITHIN_EPOCHS[name] for name in within],
            )
            return observed(wrap(loader), scripts.TRAINERS[trainer], *changes)

    theirs, ours = run(lambda loader: loader), run(partial(gpuload.wrap, device="cpu", host_budget=budget))
    arranged = sorted if order == "shuffled" else list
    assert [(forms, arranged(rows)) for forms, rows, _ in ours] == [
        (forms, arranged(rows)) for forms, rows, _ in theirs
    ]
    assert repeats([draws for *_, draws in ours]) == repeats([draws for *_, draws in theirs])


def numbered(count=6):
    return [{"image": torch.zeros(1, 2, 2), "id": index} for index in range(count)]


def noisy(count=6):
    return D.Dataset(numbered(count), M.Compose([M.RandShiftIntensityd("image", 1.0, prob=1.0)]))


def draws_of(loader):
    return [float(image.sum()) for batch in loader for image in batch["image"]]


def both_ways(observe):
    return observe(lambda loader: loader), observe(partial(gpuload.wrap, output_device="cpu"))


def test_a_trainer_that_sets_one_epoch_again_gets_fresh_draws_even_after_resuming():
    def cycle(loader, epochs):
        for epoch in epochs:
            loader.sampler.set_epoch(epoch)
            yield from (draw for _ in range(3) for draw in draws_of(loader))

    first, second = (gpuload.wrap(D.DataLoader(noisy(), batch_size=2), seed=0) for _ in range(2))
    early = list(cycle(first, [0, 0, 1]))
    second.load_state_dict(first.state_dict())
    late = list(cycle(first, [2, 3]))
    assert len(set(early + late)) == 5 * 3 * 6 and list(cycle(second, [2, 3])) == late


def test_a_sampler_whose_epoch_was_set_before_wrap_does_not_replay_the_first():
    def run(epoch):
        sampler = torch_data.DistributedSampler(range(6), 1, 0, shuffle=False)
        sampler.set_epoch(epoch)
        return draws_of(gpuload.wrap(D.DataLoader(noisy(), sampler=sampler), seed=0))

    assert not set(run(0)) & set(run(4))


def test_seeding_just_before_each_pass_repeats_the_order():
    def observe(wrap):
        loader, orders = wrap(D.DataLoader(noisy(9), shuffle=True)), []
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            orders.append(ids_of(loader))
        return repeats(orders)

    assert both_ways(observe) == ([0, 1, 0],) * 2


def test_a_recipe_that_was_seeded_draws_alike_in_every_run():
    def observe(wrap):
        runs = []
        for torch_seed, seed in ((0, 5), (1, 5), (0, 6)):
            torch.manual_seed(torch_seed)
            dataset = noisy()
            dataset.transform.set_random_state(seed)
            loader = wrap(torch_data.DataLoader(dataset))
            runs += [draws_of(loader), draws_of(loader)]
        return repeats(runs)

    assert both_ways(observe) == ([0, 1, 0, 1, 4, 5],) * 2


def test_several_loaders_over_a_recipe_that_was_seeded_once_draw_differently():
    def observe(wrap):
        dataset = noisy()
        dataset.transform.set_random_state(5)
        loaders = [wrap(torch_data.DataLoader(dataset)) for _ in range(2)]
        return repeats([*map(draws_of, loaders), draws_of(wrap(torch_data.DataLoader(dataset)))])

    assert both_ways(observe) == ([0, 1, 2],) * 2


def test_workers_that_nothing_seeds_repeat_their_draws_as_before(caplog):
    def observe(wrap):
        loader = wrap(torch_data.DataLoader(noisy(), num_workers=1))
        return draws_of(loader) == draws_of(loader)

    assert both_ways(observe) == (True, True) and "nothing seeds" in caplog.text
    assert not observe(partial(gpuload.wrap, seed=0))


def seeds_only_numpy(_):
    np.random.seed(torch.initial_seed() % 2**32)


def seeds_the_recipe(_):
    info = torch_data.get_worker_info()
    info.dataset.transform.set_random_state(info.seed)


def seeds_by_the_workers_number(number):
    torch_data.get_worker_info().dataset.transform.set_random_state(number)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(seeds_only_numpy, [0, 0, 2, 2]), (seeds_the_recipe, [0, 1, 2, 3]), (seeds_by_the_workers_number, [0, 0, 0, 0])],
)
def test_a_worker_init_fn_of_your_own_decides_whether_epochs_draw_alike(function, expected):
    def observe(wrap):
        dataset, runs = noisy(), []
        loader = wrap(D.DataLoader(dataset, num_workers=1, worker_init_fn=function))
        for seed in (None, None, 3, 3):
            dataset.transform if seed is None else dataset.transform.set_random_state(seed)
            runs.append(draws_of(loader))
        return repeats(runs)

    assert both_ways(observe) == (expected,) * 2


@pytest.mark.parametrize("seeded", ["a", "ab"])
def test_only_the_steps_that_were_seeded_draw_alike(seeded):
    def observe(wrap):
        steps = {key: M.RandShiftIntensityd(key, 1.0, prob=1.0) for key in "ab"}
        data = [{key: torch.zeros(1, 2, 2) for key in "ab"}] * 5
        loader, runs = wrap(D.DataLoader(D.Dataset(data, M.Compose(list(steps.values()))), batch_size=2)), []
        for keys in (seeded, seeded, "", seeded):
            for key in keys:
                steps[key].set_random_state(0)
            runs.append(list(loader))
        return [repeats([[batch[key].tolist() for batch in run] for run in runs]) for key in "ab"]

    assert both_ways(observe) == ([[0, 0, 2, 0], [0, 0, 2, 0] if "b" in seeded else [0, 1, 2, 3]],) * 2


def test_set_random_state_restarts_the_draws_of_gpuloads_own_recipe():
    recipe = T.Compose([T.RandShiftIntensityd("image", 1.0, prob=1.0)])
    loader, runs = gpuload.DataLoader(gpuload.CacheDataset(numbered(), recipe, progress=False)), []
    for seed in (0, None, 0, 1):
        recipe if seed is None else recipe.set_random_state(seed)
        runs.append(draws_of(loader))
    assert repeats(runs) == [0, 1, 0, 3]


def test_changes_to_gpuloads_own_dataset_take_effect_or_raise():
    step, data = T.RandShiftIntensityd("image", (1, 1), prob=1.0), numbered()
    recipe = T.Compose([step])
    subset = torch_data.Subset(gpuload.CacheDataset(data, recipe, progress=False), [0, 1])
    loader = gpuload.DataLoader(subset, 2)
    assert (ids_of(loader), draws_of(loader)) == ([0, 1], [4, 4])
    subset.indices, data[2]["id"], recipe.transforms = [2, 3], 20, (step, step)
    assert (ids_of(loader), draws_of(loader)) == ([20, 3], [8, 8])
    with pytest.raises(AttributeError, match="prob"):
        step.prob = 0


def test_a_file_that_is_rewritten_within_an_epoch_is_seen_and_the_others_stay_cached(tmp_path):
    files = [{"image": save_nifti(tmp_path / f"{i}.nii", np.zeros((2, 2, 2), np.float32))} for i in range(4)]
    wrapped, seen = gpuload.wrap(D.DataLoader(D.Dataset(files, M.LoadImaged("image")))), []
    for batch in wrapped:
        seen.append(float(batch["image"].max()))
        if len(seen) == 1:
            save_nifti(files[2]["image"], np.ones((2, 2, 2), np.float32))
    assert seen == [0, 0, 1, 0] and wrapped.cache.stats().decoded == 1


def test_a_schedule_in_the_tail_keeps_the_cache():
    flip = M.RandFlipd("image", 0.0, 0)
    data = [{"image": torch.tensor([[0.0, 1]])}] * 4
    wrapped, seen = gpuload.wrap(D.DataLoader(D.Dataset(data, M.Compose([M.EnsureTyped("image"), flip])))), []
    cache = wrapped.cache
    for batch in wrapped:
        seen.append(int(batch["image"].flatten()[0]))
        flip.prob = 1 - flip.prob
    assert seen == [0, 1, 0, 1] and wrapped.cache is cache


@pytest.mark.parametrize("options", [{"vram_budget": "1GB"}, {"cache": True}])
@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_budget_never_freezes_a_step_that_draws(rate, options):
    recipe = M.Compose([M.Lambdad("image", lambda image: image + torch.rand(()))])
    wrapped = gpuload.wrap(D.DataLoader(D.CacheDataset(numbered(), recipe, cache_rate=rate, progress=False)), **options)
    assert not set(draws_of(wrapped)[3:]) & set(draws_of(wrapped)[3:])


def with_nan(array):
    array[0, 0, 0] = np.nan
    return array


ODD_SCANS = {
    "NaN that only moves": (with_nan(volume((4, 5, 6))), [M.RandFlipd("image", 1.0, 0), M.ShiftIntensityd("image", 1)]),
    "NaN under a window": (with_nan(volume((4, 5, 6))), [M.ScaleIntensityRanged("image", 0, 1, 0, 1, clip=True)]),
    "NaN under a threshold": (with_nan(volume((4, 5, 6))), [M.ThresholdIntensityd("image", 0.5, above=False)]),
    "NaN that spreads": (with_nan(volume((4, 5, 6))), [M.NormalizeIntensityd("image")]),
    "NaN that spreads late": (
        with_nan(volume((4, 5, 6))),
        [M.RandFlipd("image", 1.0, 0), M.GaussianSmoothd("image", 1)],
    ),
    "nothing to crop to": (
        np.zeros((4, 5, 6), np.float32),
        [M.CropForegroundd("image", "image"), M.SpatialPadd("image", 7)],
    ),
    "four spatial axes": (volume((4, 5, 6, 1, 2)), [M.ScaleIntensityd("image")]),
}


@pytest.mark.parametrize("kind", ODD_SCANS)
def test_what_the_original_let_through_goes_through_with_one_warning_at_most(tmp_path, kind, device):
    array, steps = ODD_SCANS[kind]
    scans = [volume((4, 5, 6)), array, volume((4, 5, 6), 1), array]
    files = [{"image": save_nifti(tmp_path / f"{i}.nii", scan)} for i, scan in enumerate(scans)]
    loader = D.DataLoader(D.Dataset(files, M.Compose([M.LoadImaged("image", ensure_channel_first=True), *steps])))
    theirs = list(loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrapped = gpuload.wrap(loader, device=device, output_device="cpu")
        assert_alike(list(wrapped) + list(wrapped), theirs * 2)
    assert sum("1.nii" in str(warning.message) or "3.nii" in str(warning.message) for warning in caught) <= 1


def test_a_damaged_file_still_raises(tmp_path):
    path = Path(save_nifti(tmp_path / "scan.nii.gz", volume((9, 9, 9))))
    path.write_bytes(path.read_bytes()[:-6] + bytes(6))
    with pytest.raises(gpuload.DataError, match=r"scan\.nii\.gz"):
        list(gpuload.wrap(D.DataLoader(D.Dataset([{"image": str(path)}], M.LoadImaged("image")))))


def test_a_collate_fn_that_is_set_later_takes_effect():
    def observe(wrap):
        loader = wrap(D.DataLoader(noisy(2), batch_size=2))
        first = type(next(iter(loader)))
        loader.collate_fn = len
        return first, list(loader)

    assert both_ways(observe) == ((dict, [2]),) * 2


def test_a_loop_can_go_on_after_a_batch_that_raised():
    def fails(item):
        if item["id"] == 1:
            raise OSError("bad sector")
        return item

    def observe(wrap):
        batches, seen = iter(wrap(D.DataLoader(D.Dataset(numbered(3), M.Compose([M.Flipd("image", 0), fails]))))), []
        for _ in range(len(batches)):
            try:
                seen.append(int(next(batches)["id"]))
            except Exception:
                seen.append(None)
        return seen

    assert both_ways(observe) == ([0, None, 2],) * 2
