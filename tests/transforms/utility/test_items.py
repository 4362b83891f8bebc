import copy

import monai.transforms as M
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_identical, assert_same, draws, save_nifti, volume
from tests.transforms.values import shapes


def item():
    images = {"image": torch.tensor(volume((1, 4, 5))), "label": torch.tensor(volume((2, 4, 5), 1))}
    return images | {"id": 7, "meta": {"age": 50, "site_a": 1, "site_b": 2}}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Identityd", [["image", "id"]]),
        ("CopyItemsd", ["image", 2]),
        ("CopyItemsd", [["image", "meta"], 2, ["a", "b", "c", "d"]]),
        ("CopyItemsd", [["absent", "id"], 1, ["a", "b"], True]),
        ("ConcatItemsd", [["image", "label", "image"], "both"]),
        ("ConcatItemsd", [["label", "absent", "image"], "image", 0, True]),
        ("SelectItemsd", [["id", "image"]]),
        ("DeleteItemsd", [["label", "absent", "meta.age"]]),
        ("DeleteItemsd", [["^i", "meta/site_."], "/", True]),
    ],
)
def test_the_dict_is_monais(device, name, arguments):
    given = item()
    assert_identical(apply(getattr(T, name)(*arguments), given, device), getattr(M, name)(*arguments)(item()))
    assert_identical(given, item())


@given(shapes(), st.data())
def test_joining_along_any_axis(device, shape, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    parts = {"a": volume(shape), "b": volume(shape, 1, np.uint8).repeat(2, dim)}
    joined = apply(T.ConcatItemsd(["a", "b"], "c", dim), parts, device)["c"]
    assert_same(joined, np.concatenate([*parts.values()], dim))


def test_vectors_are_joined_too():
    joined = T.ConcatItemsd(["a", "b"], "c")({"a": np.array([1, 2]), "b": np.array([3])})["c"]
    assert joined.tolist() == [1, 2, 3]


def test_default_names_follow_their_keys():
    result = T.CopyItemsd(["a", "b"], 2)({"a": 1, "b": 2})
    assert result == {"a": 1, "b": 2, "a_0": 1, "a_1": 1, "b_0": 2, "b_1": 2}


def test_copies_go_their_own_way(device):
    image = volume((1, 6, 7))
    steps = [T.RandGaussianNoised("image", 1), T.CopyItemsd("image", 1, "clean"), T.ShiftIntensityd("image", 2.0)]
    batch = draws(T.Compose(steps), {"image": image}, device, 3)
    assert_same(batch["image"], batch["clean"] + 2)
    assert not np.array_equal(batch["clean"][0].cpu(), image)

    result = T.CopyItemsd(["image", "meta"])(item())
    before = copy.deepcopy(result)
    result["image"].zero_()
    result["meta"].clear()
    assert_identical([result["image_0"], result["meta_0"]], [before["image_0"], before["meta_0"]])


def test_a_path_can_be_copied_before_it_is_loaded(device, tmp_path):
    image = volume((3, 4, 5))
    path = save_nifti(tmp_path / "scan.nii", image)
    steps = [T.CopyItemsd("image", 2, ["path", "again"]), T.LoadImaged(["image", "again"])]
    result = apply(T.Compose(steps), {"image": path}, device)
    assert result["path"] == path
    assert_same(result["again"], image)


def test_selecting_keys_spares_what_the_cache_holds_for_a_crop(device):
    label = np.zeros((1, 9, 9), np.float32)
    label[0, 6, 2] = 1
    steps = [T.RandCropByPosNegLabeld(["image", "label"], "label", 1, 1, 0), T.SelectItemsd("label")]
    batch = draws(T.Compose(steps), {"image": volume((1, 9, 9)), "label": label}, device, 3)
    assert "image" not in batch and (batch["label"] == 1).all()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (T.CopyItemsd("image", 1, "label"), "already has this key"),
        (T.SelectItemsd("absent"), "no such key"),
        (T.ConcatItemsd(["image", "label"], "c", 1), r"\[2, 4, 5\] cannot be joined along dim=1 to \[1, 4, 5\]"),
    ],
)
def test_faults_are_named(step, cause):
    with pytest.raises(gpuload.DataError, match=cause):
        step(item())
