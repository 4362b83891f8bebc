import pickle
import threading
import time

import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, numpy, save_nifti, volume

IMAGES = [volume((1, 4, 5), seed) for seed in range(4)]


def loader(steps, device="cpu", items=None, **options):
    items = items or [{"image": image, "id": index} for index, image in enumerate(IMAGES)]
    dataset = gpuload.CacheDataset(items, T.Compose(steps), progress=False, device=device, num_workers=2)
    return gpuload.DataLoader(dataset, 2, seed=0, **options)


def squared(item):
    time.sleep(0)  # keeps it from being fused
    return item | {"image": item["image"] ** 2}


@gpuload.deterministic
def doubled(item):
    return item | {"image": item["image"] * 2}


@pytest.mark.parametrize("mark", [lambda f: f, gpuload.deterministic, gpuload.batched])
@pytest.mark.parametrize("place", range(4))
def test_a_step_may_stand_anywhere(device, mark, place):
    steps = [
        T.ShiftIntensityd("image", 1.0),
        T.RandFlipd("image", 1.0, 0),
        T.RandShiftIntensityd("image", (2, 2), prob=1),
    ]
    by_hand = [lambda x: x + 1, lambda x: x[:, :, ::-1], lambda x: x + 2]
    steps.insert(place, mark(squared))
    by_hand.insert(place, np.square)
    expected, batches = np.stack(IMAGES), loader(steps, device)
    for function in by_hand:
        expected = function(expected)
    for _ in range(2):
        epoch = list(batches)
        assert_same(torch.cat([batch["image"] for batch in epoch]), expected)
        assert torch.cat([batch["id"] for batch in epoch]).tolist() == [0, 1, 2, 3]
    assert_same(batches.dataset[1]["image"], expected[1])
    assert [fallback.split(":")[0] for fallback in batches.plan.fallbacks] == ["squared"]


@pytest.mark.parametrize(("mark", "calls"), [(lambda f: f, 12), (gpuload.deterministic, 4), (gpuload.batched, 6)])
def test_how_often_a_step_runs(mark, calls):
    seen = []
    batches = loader([T.EnsureTyped("image"), mark(lambda item: seen.append(1) or item)])
    for _ in range(3):
        list(batches)
    assert len(seen) == calls


@pytest.mark.parametrize("before", [[], [T.EnsureTyped("image")]])
@pytest.mark.parametrize("mark", [lambda f: f, gpuload.deterministic])
def test_writing_into_the_input_harms_neither_the_data_nor_the_cache(device, before, mark):
    def in_place(item):
        item["image"] += 1
        item["notes"].append("seen")
        return item

    items = [{"image": image.copy(), "notes": []} for image in IMAGES[:2]]
    batches = loader([*before, mark(in_place)], device, items)
    for _ in range(2):
        [batch] = batches
        assert_same(batch["image"], np.stack(IMAGES[:2]) + 1)
        assert len(batch["notes"]) == 1
    assert_same(items[0]["image"], IMAGES[0])
    assert items[0]["notes"] == []


def test_a_step_that_is_not_thread_safe_is_never_entered_twice():
    inside = threading.Lock()

    def fragile(item):
        assert inside.acquire(blocking=False)
        time.sleep(0.002)
        inside.release()
        return item

    items = [{"image": image} for image in IMAGES * 8]
    assert len(list(loader([gpuload.deterministic(fragile), fragile], items=items))) == 16


def test_a_list_in_return_is_several_crops_that_draw_apart(device):
    steps = [T.EnsureType(), lambda x: [x[:, :2], x[:, 2:]], T.RandShiftIntensity(1, prob=1)]
    batch = numpy(draws(T.Compose(steps), IMAGES[0], device, 2))
    offsets = batch - np.concatenate([IMAGES[0].reshape(2, 1, 2, 5)] * 2)
    assert np.ptp(offsets, axis=(1, 2, 3)).max() < 1e-6
    assert len(np.unique(offsets[:, 0, 0, 0].round(4))) == 4


def test_only_the_images_of_a_tuple_pass_through_a_step():
    image, label = apply(T.Compose([np.negative]), (IMAGES[0], 3), "cpu")
    assert_same(image, -IMAGES[0])
    assert label == 3


def test_an_image_keeps_its_affine_across_a_step(device, tmp_path):
    scan = volume((4, 5, 6))
    item = {"image": save_nifti(tmp_path / "scan.nii", scan, np.diag([-2.0, 1, 1, 1]))}
    steps = [T.LoadImaged("image"), squared, T.EnsureChannelFirstd("image"), T.Orientationd("image", "RAS")]
    result = apply(T.Compose(steps), item, device)["image"]
    assert_same(result, scan[None, ::-1] ** 2)
    assert result.affine[0].tolist() == [2, 0, 0, -6]


def test_an_error_keeps_its_type_and_names_the_file(tmp_path):
    def broken(item):
        raise ZeroDivisionError("no volume")

    items = [{"image": save_nifti(tmp_path / "scan.nii", volume((4, 5, 6)))}]
    with pytest.raises(ZeroDivisionError, match=r"no volume \(in broken, on .*scan\.nii"):
        list(loader([T.LoadImaged("image"), broken], items=items))
    with pytest.raises(TypeError, match="returned None"):
        list(loader([lambda item: None]))


def test_a_subclass_with_its_own_call_is_the_users_step():
    class Negated(T.ScaleIntensityd):
        def __call__(self, item):
            return {"image": -super().__call__(item)["image"]}

    batches = loader([Negated("image")])
    assert next(iter(batches))["image"].min() == -1
    assert "Negated" in batches.plan.fallbacks[0]


def test_a_mark_on_a_class_is_not_inherited():
    @gpuload.deterministic
    class Counted:
        calls = 0

        def __call__(self, item):
            self.calls += 1
            return item

    class Derived(Counted): ...

    for step, calls in ((Counted(), 4), (Derived(), 8)):
        batches = loader([step])
        list(batches), list(batches)
        assert step.calls == calls


def test_recipes_with_marked_steps_can_be_pickled():
    steps = [
        doubled,
        gpuload.deterministic(squared),
        T.Lambdad("image", abs),
        T.OneOf([T.ShiftIntensityd("image", 1.0)]),
    ]
    copy = pickle.loads(pickle.dumps(T.Compose(steps)))
    assert_same(copy({"image": IMAGES[0]})["image"], (IMAGES[0] * 2) ** 2 + 1)
    assert [placed.step.is_cacheable for placed in copy.placed()] == [True, True, False, False]


@pytest.mark.parametrize("mark", [lambda f: f, gpuload.deterministic, gpuload.batched])
def test_an_image_under_a_new_key_stays_with_those_of_its_size(device, tmp_path, mark):
    scan = volume((4, 5, 6))
    item = {"image": save_nifti(tmp_path / "scan.nii", scan, np.diag([-2.0, 1, 1, 1]))}
    steps = [
        T.LoadImaged("image", ensure_channel_first=True),
        mark(lambda sample: sample | {"mask": sample["image"] > 0}),
        T.Orientationd(("image", "mask"), "RAS"),
    ]
    result = apply(T.Compose(steps), item, device)
    assert_same(result["mask"], scan[None, ::-1] > 0)
    assert_same(result["mask"].affine, result["image"].affine)


def test_a_new_image_gets_no_affine_where_it_could_have_either(tmp_path):
    item = {k: save_nifti(tmp_path / f"{k}.nii", volume((4, 5, 6)), np.diag([k, 1.0, 1, 1])) for k in (2, 3)}
    result = T.Compose([T.LoadImaged((2, 3)), lambda sample: sample | {"sum": sample[2] + sample[3]}])(item)
    assert not hasattr(result["sum"], "affine")
