"""Reads a segmentation task in the Decathlon's format, and picks a spacing, patch and window that suit its scans."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.orientations import io_orientation
from numpy.typing import NDArray

from gpuload.cli.unet import SIZE_MULTIPLE
from gpuload.core.errors import DataError
from gpuload.io import read
from gpuload.io.paths import Sample
from gpuload.io.public_sets import decathlon_properties, decathlon_section

_VALIDATION_SHARE = 0.2
_SURVEYED_CASES = 5
# Both are set by what two CPU cores can train on and validate in under a minute.
_VOXELS_PER_SCAN = 400_000
_PATCH_EDGE = 32


@dataclass(frozen=True)
class Task:
    """Samples have "image" and "label" paths, and "case": the label's path again, which names a batch row in errors."""

    name: str
    training: list[Sample]
    validation: list[Sample]
    channels: int
    classes: dict[int, str]  # by label value, rising; the first is the background
    spacing: tuple[float, ...]  # in mm, along R, A and S
    patch: tuple[int, ...]
    ct_window: tuple[float, float] | None  # None where intensities have no fixed scale, as in MR

    def __str__(self) -> str:
        intensity = (
            "normalised per scan" if self.ct_window is None else "CT window {:g} to {:g}".format(*self.ct_window)
        )
        return (
            f"{self.name}: {len(self.training)} training and {len(self.validation)} validation scans, "
            f"{self.channels} channel{'s' * (self.channels > 1)}, classes {', '.join(self.classes.values())}\n"
            f"Spacing {' x '.join(f'{step:g}' for step in self.spacing)} mm, "
            f"patches of {' x '.join(map(str, self.patch))}, {intensity}"
        )


@dataclass(frozen=True)
class _Survey:
    channels: int
    spacing: NDArray[np.float64]
    extent_mm: NDArray[np.float64]
    foreground: NDArray[Any]  # intensities under the label


def load_task(folder: Path, max_cases: int | None = None) -> Task:
    """Split the labelled cases as `DecathlonDataset` does, keep at most `max_cases`, and look at a few of them."""
    properties = decathlon_properties(folder)
    classes = _classes(properties.get("labels"), folder / "dataset.json")
    training, validation = _split(folder, max_cases)
    surveys = [_survey(sample) for sample in training[:_SURVEYED_CASES]]
    for sample, survey in zip(training, surveys, strict=False):
        if survey.channels != surveys[0].channels:
            first = training[0]["image"]
            raise DataError(f"has {survey.channels} channels, but {first} has {surveys[0].channels}", sample["image"])
    extent_mm = np.median([survey.extent_mm for survey in surveys], axis=0)
    spacing = _affordable_spacing(np.median([survey.spacing for survey in surveys], axis=0), extent_mm)
    patch = np.minimum(_PATCH_EDGE, np.ceil(extent_mm / spacing / SIZE_MULTIPLE).astype(int) * SIZE_MULTIPLE)
    return Task(
        name=str(properties.get("name", folder.name)),
        training=training,
        validation=validation,
        channels=surveys[0].channels,
        classes=classes,
        spacing=tuple(float(f"{step:.3g}") for step in spacing),
        patch=tuple(patch.tolist()),
        ct_window=_ct_window(surveys) if _is_ct(properties.get("modality")) else None,
    )


def _classes(labels: object, source: Path) -> dict[int, str]:
    if not isinstance(labels, dict) or not all(value.isdecimal() for value in labels) or not set(labels) - {"0"}:
        raise DataError('must name the classes by value, as in {"0": "background", "1": "spleen"}', source, "labels")
    return dict(sorted(({0: "background"} | {int(value): str(name) for value, name in labels.items()}).items()))


def _split(folder: Path, max_cases: int | None) -> tuple[list[Sample], list[Sample]]:
    shuffled, _ = decathlon_section(folder, "training", seed=0, val_frac=0)
    if len(shuffled) < 2 or not all("image" in sample and "label" in sample for sample in shuffled):
        raise DataError(
            "must list two or more cases, each with an image and a label", folder / "dataset.json", "training"
        )
    cases = [{"image": case["image"], "label": case["label"], "case": case["label"]} for case in shuffled[:max_cases]]
    held_out = max(1, int(len(cases) * _VALIDATION_SHARE))
    return cases[held_out:], cases[:held_out]


def _survey(sample: Sample) -> _Survey:
    image, label = read(sample["image"]), read(sample["label"])
    shape = image.array.shape[1:]
    if len(shape) != 3:
        raise DataError(f"has the shape {shape}, but a 3D U-Net needs volumes", sample["image"], "image")
    if label.array.shape != (1, *shape):
        raise DataError(
            f"has the shape {label.array.shape}, but its image needs {(1, *shape)}", sample["label"], "label"
        )
    to_ras = np.argsort(io_orientation(image.affine)[:, 0])  # type: ignore[no-untyped-call]
    spacing = np.linalg.norm(image.affine[:3, :3], axis=0)
    foreground = image.array[:, label.array[0] != 0].ravel()
    return _Survey(len(image.array), spacing[to_ras], (spacing * shape)[to_ras], foreground[np.isfinite(foreground)])


def _affordable_spacing(spacing: NDArray[np.float64], extent_mm: NDArray[np.float64]) -> NDArray[np.float64]:
    """Coarsen the finest axes first, until a whole scan is small enough."""
    while np.prod(extent_mm / spacing) > _VOXELS_PER_SCAN:
        spacing = np.maximum(spacing, spacing.min() * 1.05)
    return spacing


def _is_ct(modality: object) -> bool:
    names = modality.values() if isinstance(modality, dict) else [modality]
    return {str(name).upper() for name in names} == {"CT"}


def _ct_window(surveys: list[_Survey]) -> tuple[float, float] | None:
    """The labelled tissue's range, widened so that its surroundings keep their contrast too."""
    foreground = np.concatenate([survey.foreground for survey in surveys])
    if not foreground.size:
        return None
    low, high = np.percentile(foreground, [0.5, 99.5])
    margin = (high - low) / 2
    return (float(f"{low - margin:.3g}"), float(f"{high + margin:.3g}")) if margin > 0 else None
