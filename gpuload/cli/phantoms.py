"""CT-like abdomens, written as a task in the Decathlon's format, so that the demo needs no download."""

from __future__ import annotations

import json
from pathlib import Path

import nibabel
import numpy as np
from numpy.typing import ArrayLike, NDArray

_FIELD_OF_VIEW_MM = np.array([340.0, 280.0, 220.0])
_AIR_HU, _TISSUE_HU, _BONE_HU, _NOISE_HU = -1000, 20, 600, 20
# Class, Hounsfield units, centre and radii in mm. The bowel is as bright as the liver, so a threshold is not enough.
_ORGANS = (
    (0, 90, (60, -55, -50), (25, 20, 35)),
    (1, 90, (-60, -15, 30), (65, 60, 55)),
    (2, 170, (-62, 45, -50), (26, 26, 42)),
    (2, 170, (62, 45, -25), (26, 26, 42)),
)


def write_phantoms(folder: Path, count: int, seed: int) -> None:
    """Write `count` scans of different sizes and spacings, their labels, and `dataset.json`."""
    random = np.random.default_rng(seed)
    cases = [
        {"image": f"imagesTr/phantom_{n:03}.nii.gz", "label": f"labelsTr/phantom_{n:03}.nii.gz"} for n in range(count)
    ]
    for case in cases:
        spacing = np.array([3.5, 3.5, 5.0]) * random.uniform(0.9, 1.1, 2)[[0, 0, 1]]
        affine = np.diag([-spacing[0], -spacing[1], spacing[2], 1])  # LPS, as scanners store it
        for name, voxels in zip(case.values(), _abdomen(spacing, random), strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, affine), folder / name)  # type: ignore[no-untyped-call]
    description = {
        "name": "Phantoms",
        "modality": {"0": "CT"},
        "labels": {"0": "background", "1": "liver", "2": "kidney"},
        "training": cases,
    }
    (folder / "dataset.json").write_text(json.dumps(description, indent=1))


def _abdomen(spacing: NDArray[np.float64], random: np.random.Generator) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    shape = np.round(_FIELD_OF_VIEW_MM / spacing).astype(int)
    axes_mm = np.ix_(*((np.arange(size) - (size - 1) / 2) * step for size, step in zip(shape, spacing, strict=True)))

    def ellipsoid(centre: ArrayLike, radii: ArrayLike) -> NDArray[np.bool_]:
        moved = np.asarray(centre) + random.uniform(-8, 8, 3)
        scaled = np.asarray(radii) * random.uniform(0.88, 1.12, 3)
        x, y, z = (((axis - middle) / radius) ** 2 for axis, middle, radius in zip(axes_mm, moved, scaled, strict=True))
        return np.asarray(x + y + z < 1)

    image = np.full(shape, _AIR_HU, np.float32)
    label = np.zeros(shape, np.uint8)
    image[ellipsoid((0, 0, 0), (150, 115, np.inf))] = _TISSUE_HU
    image[ellipsoid((0, 70, 0), (18, 18, np.inf))] = _BONE_HU
    for organ_class, brightness, centre, radii in _ORGANS:
        inside = ellipsoid(centre, radii)
        image[inside] = brightness + random.uniform(-15, 15)
        label[inside] = organ_class
    image += _NOISE_HU * random.standard_normal(shape, np.float32)
    return image.round().astype(np.int16), label
