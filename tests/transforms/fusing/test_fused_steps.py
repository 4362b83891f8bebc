"""The user's functions as kernels, in gpuload's datasets and under wrap."""

import functools
import pickle
import random
import subprocess
import sys
import threading

import monai.data
import monai.transforms as M
import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.support import assert_identical, assert_same, numpy, save_nifti, volume
from tests.wrapping import BOTH, assert_alike

IMAGES = [torch.from_numpy(volume((2, 4, 5), seed)) for seed in range(4)]
ITEMS = [{"image": image, "id": index} for index, image in enumerate(IMAGES)]


def loader_of(steps, items=ITEMS, batch_size=2, device="cpu", **options):
    dataset = gpuload.CacheDataset(items, steps, progress=False, device=device, **options)
    return gpuload.DataLoader(dataset, batch_size, seed=0)


def images_of(loader):
    return torch.cat([batch["image"] for batch in loader])


def names_in(steps):
    return [placed.step.name for placed in steps]


@pytest.fixture
def files(tmp_path):
    def scan(name, seed, spacing, dtype):
        array = volume((6, 5, 4), seed, dtype) % 3
        return save_nifti(tmp_path / f"{name}{seed}.nii", array, np.diag([-spacing, 1.0, 2.0, 1.0]))

    return [{"image": scan("i", i, 2, np.float32), "label": scan("l", i, 3, np.uint8), "id": i} for i in range(2)]


def monai_loader(files, *steps, **options):
    recipe = M.Compose([M.LoadImaged(BOTH, ensure_channel_first=True), *steps])
    return monai.data.DataLoader(monai.data.Dataset(files, recipe), batch_size=2, **options)


def test_a_function_is_cached_before_a_random_step_and_fused_after_it(device):
    steps = [T.Lambdad("image", lambda x: x * 3), T.RandFlipd("image", 1.0, 0), T.Lambdad("image", torch.relu)]
    loader = loader_of(steps, device=device)
    for _ in range(2):
        assert_same(images_of(loader), (torch.stack(IMAGES) * 3).flip(2).relu())
    assert loader.plan.fallbacks == [] and loader.plan.launches == 1 and loader.cache.stats().decoded == 4
    assert "RandFlipd + Lambdad" in str(loader.plan)


def test_statistics_and_library_functions(device):
    def function(x):
        return torch.cat(
            [(x - x.mean()) / x.std(), x.abs().log1p() ** 1.3, x.double().exp().float() / x.amax((1, 2))[1]]
        )

    loader = loader_of([T.RandIdentity(), T.Lambdad("image", function)], device=device)
    assert_same(images_of(loader), torch.stack([function(image) for image in IMAGES]), 1e-6)
    assert loader.plan.fallbacks == []


def test_fusing_keeps_the_draws_of_rand_lambda():
    def in_python(x):
        threading.get_ident()
        return -x

    fused, python = (loader_of(T.RandLambdad("image", f, prob=0.5), ITEMS * 4) for f in (torch.neg, in_python))
    assert (len(fused.plan.fallbacks), len(python.plan.fallbacks)) == (0, 1)
    images = images_of(fused)
    assert_identical(images, images_of(python))
    assert 0 < (images == torch.stack(IMAGES * 4)).all((1, 2, 3)).sum() < 16


@pytest.mark.parametrize("before", [[], [T.RandIdentity()]], ids=["head", "tail"])
def test_each_sample_gets_the_branch_for_its_text_number_and_shape(before):
    def scaled(item):
        image = item["image"] * item["gain"] / (900 if item["modality"] == "CT" else 3)
        return item | {"image": image if item["image"].shape[1] > 4 else image + 1, "seen": item["id"]}

    kinds = [("CT", 4, 1.0), ("MR", 4, 2.0), ("MR", 6, 3.0), ("CT", 7, 4.0)]
    items = [
        {"image": torch.from_numpy(volume((1, length, 5), i)), "modality": kind, "gain": gain, "id": i}
        for i, (kind, length, gain) in enumerate(kinds)
    ]
    loader = loader_of([*before, scaled], items, 1)
    for batch, item in zip(loader, items, strict=True):
        assert_same(batch["image"][0], scaled(item)["image"], 1e-6)
        assert (list(batch), batch["seen"].item()) == (list(scaled(item)), item["id"])
    assert loader.plan.fallbacks == []


@pytest.mark.parametrize("read", ["loader", "items", "fill"])
def test_a_branch_that_draws_for_a_later_sample_is_never_cached(tmp_path, read):
    def sometimes(item):
        return item | {"image": item["image"] + (random.random() if item["id"] == 3 else 1)}

    results = []
    for _ in range(2):
        loader = loader_of(sometimes, cache_dir=tmp_path)
        assert loader.plan.fallbacks == []
        if read == "fill":
            loader.dataset.cache.fill()
        results += [loader.dataset[3]["image"] if read == "items" else images_of(loader)[3] for _ in range(2)]
        assert "draws random numbers" in loader.plan.fallbacks[0]
    assert len({float(image[0, 0, 0]) for image in results}) == 4


class Gain:
    value = 1.0

    def __call__(self, item):
        return item | {"image": item["image"] * self.value}


@pytest.mark.parametrize("kind", ["float", "int", "tensor", "attribute", "function"])
def test_a_variable_is_read_again_before_each_batch(kind):
    now, gain = {"gain": {"int": 1, "tensor": torch.ones(1)}.get(kind, 1.0), "function": lambda x: x * 1}, Gain()
    step = gain if kind == "attribute" else T.Lambdad("image", lambda x: now["function"](x) * now["gain"])
    loader = loader_of(step, batch_size=1)
    for index, batch in enumerate(loader):
        assert_same(batch["image"][0], IMAGES[index] * (index + 1))
        if kind == "function":
            now["function"] = lambda x, by=index + 2: x * by
        else:
            now["gain"] += 1
            gain.value += 1
    assert_same(loader.dataset[0]["image"], IMAGES[0] * 5)
    assert loader.plan.fallbacks == [] and not loader.cache.split.head


def test_a_change_on_a_class_is_seen():
    class Settings:
        gain = 2

    class Step:
        def shifted(self, image):
            return image + 1

        def __call__(self, item):
            return item | {"image": self.shifted(item["image"]) * Settings.gain}

    loader = loader_of(Step())
    assert_same(images_of(loader), (torch.stack(IMAGES) + 1) * 2)
    Settings.gain = 3
    assert_same(images_of(loader), (torch.stack(IMAGES) + 1) * 3)
    Step.shifted = lambda self, image: image + 5
    assert_same(images_of(loader), (torch.stack(IMAGES) + 5) * 3)
    assert loader.plan.fallbacks == []


def test_a_function_that_remembers_its_results_keeps_giving_them():
    now = {"gain": 2.0}
    gain = functools.cache(lambda: now["gain"])
    loader = loader_of(T.Lambdad("image", lambda x: x * gain()))
    for _ in range(2):
        assert_same(images_of(loader), torch.stack(IMAGES) * 2)
        now["gain"] += 1


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.numpy], ids=["tensor", "array"])
def test_a_tensor_in_shared_memory_reaches_workers_that_persist(view):
    gain = view(torch.ones(1).share_memory_())
    dataset = monai.data.Dataset([torch.ones(1, 4, 5)], M.Lambda(lambda x: x * gain[0]))
    loader = gpuload.wrap(monai.data.DataLoader(dataset, num_workers=1, persistent_workers=True), device="cpu")
    for expected in (1, 2):
        assert [float(batch.mean()) for batch in loader] == [expected]
        gain += 1


def test_a_function_that_keeps_needing_new_translations_goes_back_to_python():
    items = [{"image": IMAGES[0], "name": f"case {index}"} for index in range(20)]
    loader = loader_of(lambda item: item | {"image": item["image"] * (2 if "7" in item["name"] else 1)}, items, 20)
    assert images_of(loader)[:, 0, 0, 0].tolist() == [IMAGES[0][0, 0, 0] * (2 if i % 10 == 7 else 1) for i in range(20)]
    assert "more than 16 translations" in loader.plan.fallbacks[0]


def test_the_disk_key_holds_the_functions_numbers(tmp_path):
    decoded = []
    for gain in (2.0, 2.0, 3.0):
        loader = loader_of(T.Lambdad("image", lambda x, gain=gain: x * gain), cache_dir=tmp_path)
        assert_same(images_of(loader), torch.stack(IMAGES) * gain)
        decoded.append(loader.cache.stats().decoded)
    assert decoded == [4, 0, 4]


def test_a_translation_that_differs_from_the_function_is_not_used():
    loader = loader_of(T.Lambdad("image", lambda x: x * (2 if torch.compiler.is_compiling() else 3)))
    assert_same(images_of(loader), torch.stack(IMAGES) * 3)
    assert "gave other values than its translation" in loader.plan.fallbacks[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.cumsum(1), "calls cumsum"),
        (lambda x: x[:, 1:], "works along a spatial axis"),
        (lambda x: x + torch.randn_like(x), "draws random numbers, with randn_like"),
        (lambda x: x if x.sum() > 0 else -x, "branches on values"),
        (lambda x: print() or x, "uses print"),
    ],
)
def test_the_plan_names_the_operation(function, reason):
    assert reason in loader_of(T.Lambdad("image", function)).plan.fallbacks[0]


def test_globals_that_dynamo_cannot_watch_keep_a_function_in_python():
    names = {"__name__": __name__, "BOTH": BOTH}  # the module has a global of that name too
    exec("scaled = lambda x: x * len(BOTH)", names)
    loader = loader_of(T.Lambdad("image", names["scaled"]))
    list(loader)
    names["BOTH"] = (1, 2, 3)
    assert_same(images_of(loader), torch.stack(IMAGES) * 3)


def test_a_search_among_numbers_or_sizes_is_right_for_every_sample():
    wanted = [5]
    loader = loader_of(T.Lambdad("image", lambda x: x * 2 if 3 in wanted else x))
    assert_same(images_of(loader), torch.stack(IMAGES))
    wanted[0] = 3
    assert_same(images_of(loader), torch.stack(IMAGES) * 2)
    assert loader.plan.fallbacks == []
    items = [{"image": torch.ones(1, 4, length)} for length in (5, 7)]
    loader = loader_of(T.Lambdad("image", lambda x: x * 2 if 7 in x.shape else x), items, 1)
    assert [float(batch["image"].mean()) for batch in loader] == [1, 2]


def test_an_array_has_numpys_deviation_and_types():
    items = [{"image": volume((1, 3, 4), seed, np.int16)} for seed in range(2)]
    loader = loader_of(T.Lambdad("image", lambda x: x / x.std()), items)
    assert_same(images_of(loader), np.stack([item["image"] / item["image"].std() for item in items]), 1e-12)
    assert loader.plan.fallbacks == []


def test_the_loops_modes_do_not_count_as_a_change():
    gain = 2.0
    loader = loader_of(T.Lambdad("image", lambda x: x * gain))
    for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad):
        with mode():
            assert_same(images_of(loader), torch.stack(IMAGES) * 2)
    assert names_in(loader.cache.split.head) == ["Lambdad"] and loader.cache.stats().decoded == 4


def test_a_dataset_with_fused_functions_can_be_pickled():
    dataset = loader_of(T.Lambdad("image", torch.neg)).dataset
    assert_identical(dataset[1], pickle.loads(pickle.dumps(dataset))[1])


def test_dynamo_is_imported_only_for_a_function_of_the_users():
    script = """if 1:
        import sys, torch, gpuload
        dataset = gpuload.CacheDataset([torch.ones(1, 4, 5)], gpuload.transforms.RandFlip(), device="cpu")
        list(gpuload.DataLoader(dataset))
        sys.exit("torch._dynamo" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


class Regions(M.MapTransform):
    def __call__(self, data):
        item = dict(data)
        for key in self.key_iterator(item):
            item[key] = torch.cat([item[key] > 0, item[key] == 2]).float()
        return item


def erased(label):
    label[label == 1] = 0
    return label > 0


UNDER_WRAP = {
    "own class": [Regions("label")],
    "channel": [M.Lambdad("image", lambda x: x[0]), M.EnsureChannelFirstd("image")],
    "through NumPy, which loses the affine": [M.Lambdad("image", lambda x: np.clip(x, 0.5, 1))],
    "left as an array": [lambda item: item | {"label": np.where(item["label"] > 0, 1.0, 0.0).astype(np.float32)}],
    "written into, and kept apart": [M.Lambdad("label", erased, overwrite="mask")],
    "the first operand's affine": [lambda item: {**item, "both": item["label"] * item["image"], "id": 5}],
    "plain tensors": [M.EnsureTyped(BOTH, track_meta=False), M.Lambdad("image", torch.neg), Regions("label")],
    "class numbers keep their type": [M.EnsureTyped("id"), Regions("label")],
    "certain": [M.RandLambdad(BOTH, torch.neg)],
    "never": [M.RandLambdad(BOTH, torch.neg, prob=0.0)],
}


@pytest.mark.parametrize("name", UNDER_WRAP)
def test_under_wrap_types_affines_and_records_are_monais(files, name):
    loader = monai_loader(files, M.RandFlipd(BOTH, 1.0, 0), *UNDER_WRAP[name])
    wrapped = gpuload.wrap(loader, device="cpu")
    [ours], [theirs] = wrapped, loader
    assert wrapped.plan.fallbacks == []
    assert_alike(ours, theirs)
    for key in (key for key, value in theirs.items() if hasattr(value, "meta") and value.ndim > 1):
        mine, others = ([entry["class"] for entry in batch[key].applied_operations[0]] for batch in (ours, theirs))
        assert mine == others, key


@pytest.mark.parametrize("kind", [M.Lambdad, M.RandLambdad])
def test_monai_can_invert_a_fused_lambda(files, kind):
    steps = M.Flipd("image", 0), kind("image", lambda x: x * 2)
    [batch] = gpuload.wrap(monai_loader(files, *steps), device="cpu")
    restored = M.Compose(steps).inverse(monai.data.decollate_batch(batch)[0])
    assert_same(restored["image"], M.LoadImage(ensure_channel_first=True)(files[0]["image"]) * 2)


def test_a_write_into_memory_that_two_keys_share_shows_in_both(files):
    loader = monai_loader(files, lambda item: item | {"view": item["label"][:1]}, M.Lambdad("label", erased))
    assert_alike(list(gpuload.wrap(loader, device="cpu")), list(loader))


def test_a_function_that_looks_at_metadata_stays_python(files):
    step = M.Lambdad("image", lambda x: x * 2 if isinstance(x, monai.data.MetaTensor) and x.pixdim[0] > 5 else x)
    assert "more than an image's values" in gpuload.wrap(monai_loader(files, step), device="cpu").plan.fallbacks[0]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_change_is_seen_when_the_original_would_see_it(workers):
    def gains(wrap):
        now, seen = {"gain": 1.0}, []
        dataset = monai.data.Dataset([torch.ones(1, 4, 5)] * 3, M.Lambda(lambda x: x * now["gain"]))
        loader = wrap(monai.data.DataLoader(dataset, **workers))
        for _ in range(2):
            for batch in loader:
                seen.append(float(batch.mean()))
                now["gain"] += 1
        return seen

    assert gains(lambda loader: gpuload.wrap(loader, device="cpu", vram_budget=0)) == gains(lambda loader: loader)


def test_dynamo_runs_only_on_the_loops_thread(monkeypatch):
    """It puts torch's random state back afterwards, which would undo the draws of a training step beside it."""
    threads, get_state = set(), torch.random.get_rng_state
    monkeypatch.setattr(torch.random, "get_rng_state", lambda: threads.add(threading.current_thread()) or get_state())
    items = [{"image": image[: 1 + index % 2]} for index, image in enumerate(IMAGES)]
    dataset = gpuload.Dataset(items, T.Lambdad("image", torch.neg), device="cpu")
    for batch, item in zip(gpuload.DataLoader(dataset), items, strict=True):
        assert_same(numpy(batch["image"][0]), -item["image"])
    assert threads == {threading.current_thread()} and names_in(dataset.cache.split.head) == ["Lambdad"]
