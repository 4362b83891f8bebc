"""Files shaped like the public sets, written once into the user's cache folder. Each depends only on its number."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import platformdirs
from PIL import Image

from benchmarks.machine import CORES

# Give this a new number whenever the files' contents change.
FOLDER = platformdirs.user_cache_path("gpuload") / "benchmarks-1"

_GOLDEN_RATIO = 0.618034  # its multiples spread evenly over [0, 1), so a small set has a large one's mix of sizes


def ct_scans(count: int) -> list[dict]:
    """512 x 512 x (40 to 140) in whole Hounsfield units, stored as float32, with one labelled organ."""
    return _scans("ct", count, _ct)


def mri_scans(count: int) -> list[dict]:
    """240 x 240 x 155 x 4, zero outside the brain, with three nested tumour classes."""
    return _scans("mri", count, _mri)


def rough_mri_scans(count: int) -> list[dict]:
    """As `mri_scans`, and as hard to pack as a real BraTS case: int16, 18% brain, 11 bits of spread in a brick."""
    return _scans("rough_mri", count, _rough_mri)


def head_scans(count: int) -> list[dict]:
    """One MR channel of 120 x 120 x 80, with one labelled structure."""
    return _scans("head", count, _head)


def pictures(count: int) -> list[dict]:
    """Grey 64 x 64 JPEGs in six classes."""
    samples = [{"image": str(FOLDER / f"pictures/{number:05}.jpeg"), "label": number % 6} for number in range(count)]
    for number, sample in enumerate(samples):
        if not os.path.exists(sample["image"]):
            random = np.random.default_rng(number)
            blob = _distance((64, 64), random.uniform(24, 40, 2), random.uniform(12, 30, 2))
            grey = (200 * np.exp(-blob) + random.normal(20, 8, blob.shape)).clip(0, 255).astype(np.uint8)
            _save_whole(Image.fromarray(grey).save, sample["image"])
    return samples


def _scans(kind: str, count: int, make: Callable) -> list[dict]:
    def sample(number: int) -> dict:
        paths = {key: str(FOLDER / kind / f"{key}_{number:02}.nii.gz") for key in ("image", "label")}
        if not all(map(os.path.exists, paths.values())):
            *arrays, affine = make(number, np.random.default_rng(number))
            for path, array in zip(paths.values(), arrays, strict=True):
                _save_whole(nibabel.Nifti1Image(array, affine).to_filename, path)
        return paths

    with ThreadPoolExecutor(min(CORES, 8)) as pool:
        return list(pool.map(sample, range(count)))


def _save_whole(save: Callable[[Path], None], path: str) -> None:
    """An interrupted run must not leave half a file for the next one."""
    unfinished = Path(path).with_name(f".{os.getpid()}.{Path(path).name}")
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    save(unfinished)
    unfinished.replace(path)


def _distance(shape, centre, radii) -> np.ndarray:
    """Below 1 inside the ellipsoid."""
    axes = np.ix_(*map(np.arange, shape))
    return sum(np.float32((axis - at) / radius) ** 2 for axis, at, radius in zip(axes, centre, radii, strict=True))


def _ct(number: int, random: np.random.Generator):
    depth = round(40 + 100 * (number * _GOLDEN_RATIO % 1) ** (2 / 3))  # 100 on average
    shape = (512, 512, depth)
    body = _distance(shape[:2], (256, 256), np.array([192, 145]) * random.uniform(0.93, 1.07, 2)) < 1
    organ = _distance(shape, (350, 280, depth * random.uniform(0.4, 0.6)), (50, 45, 10)) < 1
    image = 15 * random.standard_normal(shape, np.float32)
    image += np.where(body, np.float32(40), np.float32(-1000))[..., None]
    image[organ] += 60
    return image.round(), organ.astype(np.uint8), np.diag([-0.8, -0.8, 5, 1])


def _mri(number: int, random: np.random.Generator):
    shape = (240, 240, 155)
    brain = _distance(shape, (120, 120, 77), (70, 85, 65)) < 1
    tumour = _distance(shape, random.uniform((100, 100, 60), (140, 140, 95)), (28, 28, 24))
    label = (tumour < 1).astype(np.uint8) + (tumour < 0.5) + (tumour < 0.2)
    image = np.zeros((*shape, 4), np.float32)
    image[brain] = random.normal((400, 600, 650, 450), 50, (brain.sum(), 4)).round() + 100.0 * label[brain, None]
    return image, label, np.eye(4)


def _rough_mri(number: int, random: np.random.Generator):
    _, label, affine = _mri(number, random)
    brain = _distance(label.shape, (120, 120, 77), (70, 85, 65)) < 1
    shading = 1 + 0.15 * np.sin(np.nonzero(brain)[0] / 25 + number)[:, None]
    tissue = np.array([1500, 1800, 4000, 1600]) * shading + 500.0 * label[brain, None]
    image = np.zeros((*label.shape, 4), np.int16)
    image[brain] = random.normal(tissue, 230).clip(1)
    return image, label, affine


def _head(number: int, random: np.random.Generator):
    shape = (120, 120, 80)
    label = _distance(shape, random.uniform((50, 50, 30), (70, 70, 50)), (18, 16, 12)) < 1
    image = np.abs(random.normal(400.0 * (_distance(shape, (60, 60, 40), (50, 55, 36)) < 1) + 200 * label, 30))
    return image.astype(np.float32), label.astype(np.uint8), np.diag([-0.93, 0.93, 1.21, 1])
