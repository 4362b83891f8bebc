"""What travels beside an image under gpuload's own transforms: labels in tuples, bare masks, numbers and boxes."""

import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, volume

BOTH = ("image", "label")
CLASSES = torch.from_numpy(volume((1, 9, 10), 1, np.int64) % 3 * 2)

# Each with its arguments for an image, and those that a label must get.
SPATIAL = {
    "RandRotate": ({"range_x": 0.6, "prob": 1, "mode": "bilinear"}, {"mode": "nearest"}),
    "Resize": (
        {"spatial_size": (5, 7), "mode": "bilinear", "anti_aliasing": True},
        {"mode": "nearest", "anti_aliasing": False},
    ),
    "RandFlip": ({"prob": 1, "spatial_axis": 0}, {}),
    "RandSpatialCrop": ({"roi_size": (4, 5)}, {}),
    "SpatialPad": ({"spatial_size": (12, 12), "mode": "edge"}, {}),
}


@pytest.mark.parametrize("name", SPATIAL)
@pytest.mark.parametrize("label", [CLASSES, CLASSES[0], CLASSES > 0], ids=["int64", "no channel axis", "bool"])
def test_a_label_in_a_tuple_moves_with_its_image_and_keeps_its_classes(name, label):
    given, for_labels = SPATIAL[name]
    image = torch.from_numpy(volume((2, 9, 10)))
    steps = [getattr(T, name)(**given), T.RandGaussianNoise(1), T.ScaleIntensity()]
    moved, ours, number, vector = apply(steps, (image, label, 7, torch.arange(3.0)), "cpu")
    wanted = apply(getattr(T, name)(**given | for_labels), label.reshape(1, 9, 10).float(), "cpu")
    assert_same(ours, wanted.to(label.dtype).reshape(wanted.shape[3 - label.ndim :]))
    assert_same(moved, apply(steps, image, "cpu"))
    assert (number, vector.tolist()) == (7, [0, 1, 2])


def test_another_image_in_a_tuple_is_treated_like_the_first():
    image = torch.from_numpy(volume((1, 9, 10)))
    first, second = apply([T.RandRotate(0.6, prob=1), T.ShiftIntensity(3)], (image, image.clone()), "cpu")
    assert_same(first, second)


@pytest.mark.parametrize("size", [(9, 10), (6, 7, 8)])
def test_a_mask_without_a_channel_axis_stays_aligned_in_a_dict(size, device):
    masks = [volume(size, seed, np.int64) % 2 for seed in range(2)]
    items = [{"image": np.float32(mask)[None], "label": mask, "class": 1} for mask in masks]
    steps = [
        T.SpatialPadd(BOTH, 11),
        T.RandCropByPosNegLabeld(BOTH, "label", 1, pos=1, neg=0, num_samples=8),
        T.RandFlipd((*BOTH, "class"), 0.5, 0),
    ]
    [batch] = gpuload.DataLoader(gpuload.CacheDataset(items, steps, progress=False, device=device), 2)
    assert batch["label"].shape == (16, *[1] * len(size)) and batch["label"].all() and batch["image"].all()
    flipped = apply(T.RandFlipd(BOTH, 1, 0), items[0], device)
    assert_same(flipped["label"], masks[0][::-1])


def test_boxes_are_refused_by_a_spatial_step_and_pass_any_other():
    image, boxes = torch.ones(1, 9, 10), torch.tensor([[1.0, 2, 3, 4]] * 2)
    assert_same(T.ShiftIntensity(1)((image, boxes))[1], boxes)
    for step, item in ((T.Flip(0), (image, boxes)), (T.Flipd(("image", "boxes"), 0), {"image": image, "boxes": boxes})):
        with pytest.raises(gpuload.DataError, match="fewer axes"):
            step(item)
