import monai.transforms as M
import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, meta_tensor, save_nifti, volume


def test_lambda_is_monais(device):
    image = volume((2, 4, 5))
    ours, theirs = (of.Compose([of.Flip(0), of.Lambda(lambda x: x[1:] * 2), of.Flip(1)]) for of in (T, M))
    assert_same(apply(ours, image, device), theirs(image))
    assert_same(T.Lambda()(image, np.negative), -image)


def test_each_key_has_its_own_function_and_target(device):
    item = {key: torch.tensor(volume((1, 3, 4), seed)) for seed, key in enumerate("abc")} | {"id": 3}
    arguments = [[*item, "absent"], [torch.neg, torch.abs, torch.exp, str, str]]
    named = {"overwrite": [True, "size", False, True, True], "allow_missing_keys": True}
    ours, theirs = apply(T.Lambdad(*arguments, **named), item, device), M.Lambdad(*arguments, **named)(item)
    assert ours.pop("id") == theirs.pop("id") and list(ours) == list(theirs)
    for key in theirs:
        assert_same(ours[key], theirs[key])


def test_results_keep_the_geometry():
    affine = np.diag([2.0, 3.0, 4.0, 1.0])
    steps = [T.Identityd("a"), T.EnsureTyped("a"), T.Lambdad("a", lambda x: x.numpy() + 1, overwrite="b")]
    assert_same(T.Compose(steps)({"a": meta_tensor(volume((1, 3, 4, 5)), affine)})["b"].affine, affine)


def test_one_channel_of_a_scan_can_be_picked(device, tmp_path):
    scan = volume((4, 5, 6, 3))
    steps = [T.LoadImaged("image", ensure_channel_first=True), T.Lambdad("image", lambda x: x[1])]
    steps += [T.EnsureChannelFirstd("image", channel_dim="no_channel"), T.Orientationd("image", "RAS")]
    item = {"image": save_nifti(tmp_path / "scan.nii", scan, np.diag([-1.0, 1, 1, 1]))}
    assert_same(apply(T.Compose(steps), item, device)["image"], scan[None, ::-1, :, :, 1])


@pytest.mark.parametrize(
    ("step", "mark", "calls"),
    [(T.Lambdad, lambda f: f, 6), (T.Lambdad, gpuload.deterministic, 2), (T.RandLambdad, gpuload.deterministic, 6)],
)
def test_only_a_marked_function_is_cached(step, mark, calls):
    seen = []

    def note(image):
        seen.append(1)
        return image

    items = [{"image": volume((1, 3, 4), seed)} for seed in range(2)]
    loader = gpuload.DataLoader(gpuload.CacheDataset(items, step("image", mark(note)), progress=False, device="cpu"))
    for _ in range(3):
        list(loader)
    assert len(seen) == calls
    [fallback] = loader.plan.fallbacks
    assert step.__name__ in fallback and "note" in fallback


def test_rand_lambda_tosses_one_coin_for_all_keys_of_each_crop():
    image = np.ones((1, 4, 4), np.float32)
    steps = [T.RandSpatialCropSamplesd(["a", "b"], 2, 4), T.RandLambdad(["a", "b"], torch.neg, prob=0.3)]
    batch = draws(T.Compose(steps), {"a": image, "b": image}, "cpu", 150)
    assert_same(batch["a"], batch["b"])
    negated = (batch["a"][:, 0, 0, 0] < 0).view(150, 4).float()
    assert negated.mean() == pytest.approx(0.3, abs=0.06)
    assert (negated.std(dim=1) > 0).float().mean() == pytest.approx(1 - 0.3**4 - 0.7**4, abs=0.12)


def test_a_batched_function_gets_the_whole_batch(device):
    image = volume((1, 3, 4))
    step = T.Lambdad("image", gpuload.batched(lambda batch: batch * len(batch)))
    batch = draws(T.Compose([T.EnsureTyped("image"), step]), {"image": image}, device, 5)
    assert_same(batch["image"], np.stack([image * 5] * 5))


def test_faults_are_named():
    with pytest.raises(gpuload.DataError, match="'label'"):
        T.Lambdad("label", abs)({"image": 1})
    with pytest.raises(TypeError, match=r"returned None.*in Lambdad"):
        T.Lambdad("image", print)({"image": 1})
