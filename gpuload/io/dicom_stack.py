"""Orders DICOM frames into a volume by their positions, or says why they are not one."""

from __future__ import annotations

import os
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.io.dicom_gaps import finest_gap, pass_as_even, usual_gap
from gpuload.io.dicom_header import Frame, instance_number, raw_text
from gpuload.io.geometry import LPS_TO_RAS, checked_affine

_SAME_DIRECTION = 1e-3
_SAME_POSITION_MM = 1e-2
_FEWEST_SLICES_BESIDE_A_STRAY = 3


class Stack(NamedTuple):
    """`volumes` has the frames by time point and then by slice. `affine` is that of (column, row, slice).

    `heights` are the slices' places along their normal. Where `finest_gap` is set, they must be resampled to that gap,
    and `affine` describes the result.
    """

    volumes: list[list[Frame]]
    affine: NDArray[np.float64]
    heights: NDArray[np.float64]
    finest_gap: float | None


def stack(frames: list[Frame]) -> Stack:
    try:
        _check_alike(frames)
    except DataError:
        if (stacked := _without_reference_picture(frames)) is None:
            raise
        return stacked
    return _stack_alike(frames)


def _stack_alike(frames: list[Frame]) -> Stack:
    first = frames[0]
    along_row, down_column = np.reshape(first.orientation or (1, 0, 0, 0, 1, 0), (2, 3))
    normal = np.cross(along_row, down_column)
    if not normal.any():
        raise DataError("its rows and columns point the same way")
    normal = normal / np.linalg.norm(normal)

    slices = _group_by_position(frames, normal)
    positions = np.array([[frame.position or (0, 0, 0) for frame in repeats] for repeats in slices], np.float64)
    origin, heights = positions[0, 0], positions[:, 0] @ normal
    step, finest = normal * first.spacing[2], None
    if len(slices) > 1:
        # The step follows the positions, not the normal, so a tilted gantry becomes a shear.
        step = (positions[-1, 0] - origin) / (len(slices) - 1)
        if not pass_as_even(heights):
            finest = finest_gap(heights) or _refuse_gap(slices, heights)
            step *= finest / (step @ normal)
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([along_row * first.spacing[0], down_column * first.spacing[1], step, origin])
    affine = checked_affine(LPS_TO_RAS @ matrix, (first.file.format.columns, first.file.format.rows, len(slices)))
    shifts = np.abs((positions - origin) @ np.linalg.inv(matrix[:3, :3])[:2].T).max(axis=(1, 2))
    if shifts.max() > 0.5:
        stray = slices[int(shifts.argmax())][0]
        raise DataError(f"its slices do not line up: {_name(stray)} lies {shifts.max():.3g} pixels to the side")
    return Stack([list(volume) for volume in zip(*slices, strict=True)], affine, heights, finest)


def _name(frame: Frame) -> str:
    name = os.path.basename(frame.file.path)
    return name if frame.file.frame_count == 1 else f"frame {frame.index + 1} of {name}"


def _refuse_gap(slices: list[list[Frame]], heights: NDArray[np.float64]) -> NoReturn:
    gaps = np.diff(heights)
    worst = int(np.abs(gaps - usual_gap(gaps)).argmax())
    raise DataError(
        f"a slice is missing, or the slices are unevenly spaced: the gap between {_name(slices[worst][0])} and "
        f"{_name(slices[worst + 1][0])} is {gaps[worst]:.4g} mm, where the usual gap is {usual_gap(gaps):.4g} mm"
    )


def _check_alike(frames: list[Frame]) -> None:
    first = frames[0]
    for frame in frames[1:]:
        if first.position is None or frame.position is None:
            unplaced = first if first.position is None else frame
            raise DataError(f"{_name(unplaced)} has no position, so the images are not a volume. Read them one by one")
        if difference := _difference(first, frame):
            raise DataError(f"its images are not one volume: {_name(first)} and {_name(frame)} differ in {difference}")


def _difference(first: Frame, frame: Frame) -> str | None:
    ours, theirs = first.file.format, frame.file.format
    if (ours.frame_shape, ours.photometric) != (theirs.frame_shape, theirs.photometric):
        return f"size or colours: {ours.frame_shape} {ours.photometric}, {theirs.frame_shape} {theirs.photometric}"
    if not _is_parallel(first, frame):
        return "orientation"
    if not _close(first.spacing[:2], frame.spacing[:2], 1e-3 * first.spacing[0]):
        return f"pixel spacing: {first.spacing[:2]}, {frame.spacing[:2]}"
    return None


def _is_parallel(first: Frame, second: Frame) -> bool:
    return _close(first.orientation or (), second.orientation or (), _SAME_DIRECTION)


def _close(first: tuple[float, ...], second: tuple[float, ...], tolerance: float) -> bool:
    return len(first) == len(second) and all(abs(a - b) <= tolerance for a, b in zip(first, second, strict=True))


def _without_reference_picture(frames: list[Frame]) -> Stack | None:
    """Workstations add to a reformatted series one picture that shows where its slices lie."""
    if len(frames) <= _FEWEST_SLICES_BESIDE_A_STRAY:
        return None
    for usual in frames[:2]:  # one of the two is a slice
        odd = [frame for frame in frames if frame.position is None or _difference(usual, frame)]
        if len(odd) == 1:
            break
    else:
        return None
    [stray] = odd
    try:
        stacked = _stack_alike([frame for frame in frames if frame is not stray])
    except DataError:
        return None
    # An odd picture in the place of a further slice is that slice, and the volume would be cut short without it.
    if stray.position is not None and _is_parallel(usual, stray):
        place = np.linalg.solve(stacked.affine, LPS_TO_RAS @ [*stray.position, 1])[2]
        if round(place) in (-1, len(stacked.heights)):
            return None
    elif stray.position is None and stray.file.format == usual.file.format and _is_parallel(usual, stray):
        return None
    return stacked


def _group_by_position(frames: list[Frame], normal: NDArray[np.float64]) -> list[list[Frame]]:
    """One list per slice, rising along the normal. A list holds that slice's time points or echoes, in order."""
    heights = np.array([frame.position or (0, 0, 0) for frame in frames]) @ normal
    order = np.argsort(heights, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_POSITION_MM) + 1)
    slices = [[frames[index] for index in group] for group in groups]
    if len(slices) == len(frames):
        return slices
    for repeats in slices:
        repeats.sort(key=lambda frame: (frame.time, instance_number(frame.file), frame.index))
    slices = list(map(_without_copies, slices))
    most, fewest = max(slices, key=len), min(slices, key=len)
    if len(most) == len(fewest):
        return slices
    shared = [repeats for repeats in slices if not all(_has_same_pixels(repeats[0], other) for other in repeats[1:])]
    if len(fewest) == 1 and _are_seams(shared, len(slices)):
        return [repeats[:1] for repeats in slices]
    raise DataError(
        f"a slice is doubled or missing: {_name(most[0])} and {_name(most[1])} are among {len(most)} images at "
        f"one position, but the position of {_name(fewest[0])} has {len(fewest)}"
    )


def _without_copies(repeats: list[Frame]) -> list[Frame]:
    """One of each image at a position, where an export wrote some twice."""
    seen: dict[object, Frame] = {}
    for frame in repeats:
        identity = (raw_text(frame.file.dataset, "SOPInstanceUID"), instance_number(frame.file), frame.index)
        if (twin := seen.setdefault(identity, frame)) is not frame and not _has_same_pixels(twin, frame):
            raise DataError(f"a slice is doubled: {_name(twin)} and {_name(frame)} have one UID but other pixels")
    return list(seen.values())


def _has_same_pixels(first: Frame, second: Frame) -> bool:
    if (first.index, first.slope, first.intercept) != (second.index, second.slope, second.intercept):
        return False
    ours, theirs = (getattr(frame.file.dataset, frame.file.format.keyword) for frame in (first, second))
    return bool(ours == theirs)


def _are_seams(shared: list[list[Frame]], positions: int) -> bool:
    """Whether each of these positions is the only one that two acquisitions have in common, where they meet."""
    numbers = [[raw_text(frame.file.dataset, "AcquisitionNumber") for frame in repeats] for repeats in shared]
    pairs = {frozenset(pair) for pair in numbers if len(pair) == len(set(pair)) == 2}
    return len(pairs) == len(shared) < positions / 2
