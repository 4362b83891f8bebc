"""NumPy's statistical pads and its ramp, and what keeps a step from giving nonsense."""

import numpy as np
import pytest

import gpuload
from tests.support import apply, assert_same, draws, meta_tensor, numpy, volume
from tests.transforms.spatial.oracle import BOTH, SUM_ROUNDING, M, T, matches_monai

MODES = ["minimum", "maximum", "mean", "median", "linear_ramp"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 5, 6, 7), np.float32), ((1, 4, 9), np.int16)])
def test_pads_equal_monais(device, mode, shape, dtype):
    image, border = (
        volume(shape, dtype=dtype) - dtype(50 * (dtype == np.int16)),
        (2, 0, 1, 3, 4, 2)[: 2 * len(shape) - 2],
    )
    rounding = SUM_ROUNDING * (dtype == np.float32 and mode not in MODES[:2])
    matches_monai(lambda L: L.BorderPad(border, mode), image, device, rounding)


def test_crop_foreground_pads_its_margin_with_the_least_values():
    image = volume((1, 8, 9, 7)) - 3
    image[0, 1:5, 3:9, 2:4] += 5
    matches_monai(lambda L: L.CropForeground(margin=2, k_divisible=4, mode="minimum"), image, "cpu")


def test_planned_rows_that_need_no_padding_or_skip_the_step(device):
    crop, image = T.RandSpatialCrop((3, 3), random_size=True), volume((1, 9, 9))
    plain = gpuload.CacheDataset([image], crop, progress=False, device=device)
    pad = T.OneOf([T.SpatialPad((6, 6), mode="minimum"), T.Compose([])])
    padded = gpuload.CacheDataset([image], T.Compose([crop, pad]), progress=False, device=device)
    crops, results = (
        next(iter(gpuload.DataLoader(d, batch_size=24, sampler=(0,) * 24, seed=0, collate_fn=list)))
        for d in (plain, padded)
    )
    changed = [numpy(a).shape != numpy(b).shape for a, b in zip(crops, results, strict=True)]
    assert 0 < sum(changed) < 24
    for before, after, is_changed in zip(crops, results, changed, strict=True):
        assert_same(after, M.SpatialPad((6, 6), mode="minimum")(numpy(before)) if is_changed else before)


@pytest.mark.parametrize(
    "step",
    [
        T.SpatialPad(10**6),
        T.SpatialPad((-1, -1, 2**40)),
        T.BorderPad(10**5, "edge"),
        T.DivisiblePad(10**5, "mean"),
        T.ResizeWithPadOrCrop(10**6),
        T.CropForeground(margin=10**5),
        T.RandAffine(1.0, spatial_size=10**6),
    ],
    ids=repr,
)
def test_an_absurd_size_is_refused(step):
    with pytest.raises(gpuload.DataError, match="GPULOAD_MAX_IMAGE_SIZE"):
        apply(step, volume((1, 4, 4, 4)), "cpu")


def shifted(distance):
    affine = np.eye(4)
    affine[0, 3] = distance
    return {"image": meta_tensor(volume((1, 6, 6, 6))), "label": meta_tensor(volume((1, 6, 6, 6), 1), affine)}


def test_grids_that_lie_apart_are_not_resampled():
    step = T.ResampleToMatchd("label", "image", padding_mode="zeros")
    assert numpy(apply(step, shifted(5), "cpu")["label"])[0, 5].any()
    with pytest.raises(gpuload.DataError, match=r"does not overlap.*CopyAffined"):
        apply(step, shifted(-7), "cpu")


def test_an_axis_that_was_dropped_cannot_part_two_grids():
    slices = [T.RandSpatialCropd(BOTH, (-1, -1, 3)), T.CenterSpatialCropd("label", (-1, -1, 1))]
    flat = [T.Transposed(BOTH, (3, 1, 2, 0)), T.SqueezeDimd(BOTH, -1), T.RandSpatialCropd(BOTH, 4)]
    batch = draws(T.Compose(slices + flat), dict.fromkeys(BOTH, shifted(0)["image"]), "cpu", 2)
    assert_same(batch["image"][:, 1:2], batch["label"])
    with pytest.raises(gpuload.DataError, match=r"(?s)grids differ.*CopyAffined.*ResampleToMatchd"):
        apply(T.Compose([T.CenterSpatialCropd(BOTH, (-1, -1, 1)), *flat[1:]]), shifted(2), "cpu")
