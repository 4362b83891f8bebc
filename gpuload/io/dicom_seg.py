"""DICOM segmentation objects, through highdicom."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io.extras import import_extra
from gpuload.io.geometry import LPS_TO_RAS, checked_affine
from gpuload.io.limits import check_size
from gpuload.io.paths import first_few

highdicom = import_extra("highdicom", "DICOM segmentation objects", "highdicom")


def decode_segmentation(path: str, segments: Sequence[int | str] | None) -> StoredImage:
    """One map of the segments' numbers, or a channel for each of `segments`, over the slices that the file spans."""
    try:
        segmentation = highdicom.seg.segread(path)
        geometry = segmentation.get_volume_geometry()
    except (AttributeError, KeyError, ValueError) as error:
        raise DataError(f"it is a segmentation object that breaks the standard ({error!s:.200})") from error
    if geometry is None:
        raise DataError("it is a segmentation object whose frames do not lie on one regular grid")
    labels = {int(n): str(segmentation.get_segment_description(n).segment_label) for n in segmentation.segment_numbers}
    numbers = list(labels) if segments is None else [_number_of(segment, labels) for segment in segments]
    is_soft = segmentation.SegmentationType == "FRACTIONAL"
    check_size(math.prod(geometry.spatial_shape) * (len(numbers) if segments or is_soft else 1) * (4 if is_soft else 1))
    if segments or is_soft:
        volume = segmentation.get_volume(segment_numbers=numbers)
        voxels = volume.array.T
    else:
        volume = _combined(segmentation, labels)
        voxels = volume.array.T[None]
    # highdicom's axes are (slice, row, column). Slices rise along the normal here, as those of a series do.
    affine = volume.affine[:, [2, 1, 0, 3]]
    if np.linalg.det(affine) < 0:
        affine[:, 3] += affine[:, 2] * (voxels.shape[-1] - 1)
        affine[:, 2] *= -1
        voxels = voxels[..., ::-1].copy(order="K")
    affine = checked_affine(LPS_TO_RAS @ affine, voxels.shape[1:])
    return StoredImage(voxels, affine, "last" if len(voxels) > 1 else "none", omits_background=True)


def _combined(segmentation: Any, labels: dict[int, str]) -> Any:
    try:
        return segmentation.get_volume(combine_segments=True)
    except RuntimeError as error:
        if "overlap" not in str(error):
            raise
        raise DataError(
            f"its segments overlap, so one map cannot hold them. Give each a channel with segments=[...], by number "
            f"or label: {_listed(labels)}"
        ) from None


def _number_of(segment: int | str, labels: dict[int, str]) -> int:
    wanted = segment.casefold() if isinstance(segment, str) else segment
    matches = [number for number, label in labels.items() if wanted in (number, label.casefold())]
    if len(matches) != 1:
        raise DataError(f"it has {len(matches) or 'no'} segments named {segment!r}. Its segments: {_listed(labels)}")
    return matches[0]


def _listed(labels: dict[int, str]) -> str:
    return first_few([f"{number} ({label!r})" for number, label in labels.items()], 20)
