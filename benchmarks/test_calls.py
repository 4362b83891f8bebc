"""One sample at a time: `dataset[i]`, and a transform called on its own."""

from contextlib import nullcontext
from itertools import cycle

import monai.transforms
import pytest
import torch

import gpuload.transforms
from benchmarks import monai_peer
from benchmarks.cases import CASES, NO_SLOWER, monais, ours
from benchmarks.machine import DEVICE
from benchmarks.scoreboard import Beats, Row
from benchmarks.timing import Calls

TWICE = (Beats("MONAI", 2),)
LIBRARIES = {"gpuload": gpuload.transforms, "MONAI": monai.transforms}
ALONE = {
    "Flip": lambda T: T.Flip(0),
    "NormalizeIntensity": lambda T: T.NormalizeIntensity(),
    "GaussianSmooth": lambda T: T.GaussianSmooth(1.0),
    "RandAffine": lambda T: T.RandAffine(1, rotate_range=0.3),
    "RandShiftIntensity": lambda T: T.RandShiftIntensity(0.1, prob=0.5),
    "CropForeground": lambda T: T.CropForeground(),
    "CenterSpatialCrop": lambda T: T.CenterSpatialCrop(48),
}
SHAPES = {
    "64x64": [(64, 64)],
    "160^3": [(160, 160, 160)],
    "1,024 small sizes": [(48 + number % 32, 48 + number // 32) for number in range(1024)],
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", ["10 samples, batch 1", "odd patch, 4 channels", "only a flip", "whole volumes"])
def test_indexing(name, library, stopwatch):
    case = CASES[name]
    row = Row(f"dataset[i], {name.removesuffix(', batch 1')}", "ms", TWICE)
    with nullcontext(ours(case)) if library == "gpuload" else monais(case, "VRAM", monai_peer.IN_PROCESS, None) as data:
        stopwatch.per_batch([row], library, Calls(lambda: data[0]))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("name", ALONE)
def test_a_transform_on_its_own(name, shapes, library, stopwatch):
    transform = ALONE[name](LIBRARIES[library])
    images = cycle([torch.rand(1, *shape, device=DEVICE) for shape in SHAPES[shapes]])
    row = Row(f"{name} on its own, {shapes}", "ms", TWICE if len(SHAPES[shapes]) > 1 else NO_SLOWER)
    with monai_peer.without_metadata():
        stopwatch.per_batch([row], library, Calls(lambda: transform(next(images))))
