"""Orders DICOM frames into a volume by their positions, or says why they are not one."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.io.dicom_header import Frame, instance_number, raw_text
from gpuload.io.geometry import LPS_TO_RAS, checked_affine

_SAME_DIRECTION = 1e-3
_SAME_POSITION_MM = 1e-2
# Scanners round positions, some to a tenth of a millimetre. A missing slice moves its neighbours by a third of a step
# or more, so this share of a voxel tells the two apart.
_POSITION_TOLERANCE = 0.15


def stack(frames: list[Frame]) -> tuple[list[list[Frame]], NDArray[np.float64]]:
    """The frames by time point and then by slice, and the affine of (column, row, slice)."""
    first = frames[0]
    _check_alike(frames)
    along_row, down_column = np.reshape(first.orientation or (1, 0, 0, 0, 1, 0), (2, 3))
    normal = np.cross(along_row, down_column)
    if not normal.any():
        raise DataError("its rows and columns point the same way")
    normal = normal / np.linalg.norm(normal)

    slices = _group_by_position(frames, normal)
    positions = np.array([[frame.position or (0, 0, 0) for frame in repeats] for repeats in slices], np.float64)
    origin = positions[0, 0]
    # The step follows the positions, not the normal, so a tilted gantry becomes a shear.
    step = (positions[-1, 0] - origin) / (len(slices) - 1) if len(slices) > 1 else normal * first.spacing[2]
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([along_row * first.spacing[0], down_column * first.spacing[1], step, origin])
    affine = checked_affine(LPS_TO_RAS @ matrix, (first.file.format.columns, first.file.format.rows, len(slices)))
    _check_even(slices, positions, matrix, normal)
    return [list(volume) for volume in zip(*slices, strict=True)], affine


def _name(frame: Frame) -> str:
    name = os.path.basename(frame.file.path)
    return name if frame.file.frame_count == 1 else f"frame {frame.index + 1} of {name}"


def _check_alike(frames: list[Frame]) -> None:
    first = frames[0]
    for frame in frames[1:]:
        if first.position is None or frame.position is None:
            unplaced = first if first.position is None else frame
            raise DataError(f"{_name(unplaced)} has no position, so the images are not a volume. Read them one by one")
        ours, theirs = first.file.format, frame.file.format
        if (ours.frame_shape, ours.photometric) != (theirs.frame_shape, theirs.photometric):
            difference = (
                f"size or colours: {ours.frame_shape} {ours.photometric}, {theirs.frame_shape} {theirs.photometric}"
            )
        elif not _close(first.orientation or (), frame.orientation or (), _SAME_DIRECTION):
            difference = "orientation"
        elif not _close(first.spacing[:2], frame.spacing[:2], 1e-3 * first.spacing[0]):
            difference = f"pixel spacing: {first.spacing[:2]}, {frame.spacing[:2]}"
        else:
            continue
        raise DataError(f"its images are not one volume: {_name(first)} and {_name(frame)} differ in {difference}")


def _close(first: tuple[float, ...], second: tuple[float, ...], tolerance: float) -> bool:
    return len(first) == len(second) and all(abs(a - b) <= tolerance for a, b in zip(first, second, strict=True))


def _group_by_position(frames: list[Frame], normal: NDArray[np.float64]) -> list[list[Frame]]:
    """One list per slice, rising along the normal. A list holds that slice's time points or echoes, in order."""
    heights = np.array([frame.position or (0, 0, 0) for frame in frames]) @ normal
    order = np.argsort(heights, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_POSITION_MM) + 1)
    slices = [[frames[index] for index in group] for group in groups]
    most, fewest = max(slices, key=len), min(slices, key=len)
    if len(most) == 1:
        return slices
    if len(most) != len(fewest):
        raise DataError(
            f"a slice is doubled or missing: {_name(most[0])} and {_name(most[1])} are among {len(most)} images at "
            f"one position, but the position of {_name(fewest[0])} has {len(fewest)}"
        )
    for repeats in slices:
        repeats.sort(key=lambda frame: (frame.time, instance_number(frame.file), frame.index))
        seen: dict[object, Frame] = {}
        for frame in repeats:
            identity = (raw_text(frame.file.dataset, "SOPInstanceUID"), instance_number(frame.file), frame.index)
            if (twin := seen.setdefault(identity, frame)) is not frame:
                raise DataError(f"a slice is doubled: {_name(twin)} and {_name(frame)} are the same image")
    return slices


def _check_even(
    slices: list[list[Frame]], positions: NDArray[np.float64], matrix: NDArray[np.float64], normal: NDArray[np.float64]
) -> None:
    indices = (positions - matrix[:3, 3]) @ np.linalg.inv(matrix[:3, :3]).T
    indices[..., 2] -= np.arange(len(slices))[:, None]
    errors = np.abs(indices).max(axis=1)
    if errors[:, 2].max() > _POSITION_TOLERANCE:
        gaps = np.diff(positions[:, 0] @ normal)
        usual = np.sort(gaps)[(len(gaps) - 1) // 2]
        worst = int(np.abs(gaps - usual).argmax())
        raise DataError(
            f"a slice is missing, or the slices are unevenly spaced: the gap between {_name(slices[worst][0])} and "
            f"{_name(slices[worst + 1][0])} is {gaps[worst]:.4g} mm, where the usual gap is {usual:.4g} mm"
        )
    if (shift := errors[:, :2].max(axis=1)).max() > 0.5:
        stray = slices[int(shift.argmax())][0]
        raise DataError(f"its slices do not line up: {_name(stray)} lies {shift.max():.3g} pixels to the side")
