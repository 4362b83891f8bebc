"""Transforms that are taken over by their name, with all of their arguments."""

import monai.data as D
import monai.transforms as M
import pytest

import gpuload
from gpuload.interop.monai.translate import translated
from tests.support import meta_tensor, volume
from tests.transforms.spatial.oracle import OBLIQUE
from tests.wrapping import BOTH, assert_alike

SIZES = {"spatial_size": (8, 10), "rand_size": (3, 4), "pad": 1, "prob": 0.7}


@pytest.mark.parametrize(
    "step",
    [
        M.GridSplitd(BOTH, (2, 3), {"image": 3, "label": (2, 4)}),
        M.GridSplitd(BOTH),
        M.MedianSmoothd("image", (1, 2)),
        M.SpatialPadd(BOTH, 12, mode=("minimum", "maximum")),
        M.CropForegroundd(BOTH, "label", margin=2, allow_smaller=False, mode="minimum"),
        M.Spacingd(BOTH, (0.71, 1.13), mode=(1, 0)),
        M.RandAffined(BOTH, prob=1.0, rotate_range=[(0.3, 0.3)], mode=(1, 0), padding_mode=("zeros", "nearest")),
        M.RandGridDistortiond(BOTH, 2, 1.0, (0.1, 0.1), mode=("bilinear", "nearest")),
    ],
    ids=lambda step: type(step).__name__,
)
def test_wrapped_batches_equal_the_originals(step):
    data = [{key: meta_tensor(volume((1, 8, 10), seed), OBLIQUE) for key in BOTH} for seed in range(2)]
    original = D.DataLoader(D.Dataset(data, M.Compose([step])), batch_size=2)
    wrapped = gpuload.wrap(original, device="cpu")
    assert_alike(next(iter(wrapped)), next(iter(original)))
    assert not wrapped.plan.fallbacks


@pytest.mark.parametrize("keys", [(), (BOTH,)], ids=["array", "dict"])
@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("RandGridDistortion", {"num_cells": (2, 3), "prob": 0.3, "distort_limit": (-0.1, 0.2), "mode": "nearest"}),
        ("RandSmoothFieldAdjustIntensity", {**SIZES, "mode": "bilinear", "align_corners": True, "gamma": (0.2, 2.0)}),
        ("RandSmoothFieldAdjustContrast", {**SIZES, "mode": "nearest", "gamma": (0.7, 2.0)}),
        ("RandSmoothDeform", {**SIZES, "field_mode": "bicubic", "def_range": (-0.1, 0.2), "grid_mode": "bilinear"}),
        ("MedianSmooth", {"radius": 2}),
        ("GridSplit", {"grid": (3, 2)}),
    ],
)
def test_arguments_are_read_back(name, given, keys):
    [step] = translated(getattr(M, name + "d" * len(keys))(*keys, **given), []).transforms
    assert step.fallback is None
    for form in step.steps.values() if keys else [step]:
        assert given.items() <= form.arguments.items()
