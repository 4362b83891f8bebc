"""From the stored pixels of DICOM frames to their values: look-up tables, rescaling, polarity and the window."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.io.dicom_header import Frame, holder_of, number, pydicom, raw_text
from gpuload.io.limits import check_size


def modality_values(pixels: NDArray[Any], frames: list[Frame], inverts: bool) -> tuple[NDArray[Any], float, float]:
    """The pixels, with the one slope and intercept that are left for the caller to apply.

    With `inverts`, MONOCHROME1 is turned over within its stored bits before the rescale, as ITK does.
    """
    first = frames[0].file
    inverts = inverts and first.format.photometric == "MONOCHROME1"
    if first.format.photometric == "PALETTE COLOR":
        pixels = _looked_up(pydicom.pixels.apply_color_lut, pixels, frames)
    elif tables := first.dataset.get("ModalityLUTSequence"):
        pixels = _looked_up(pydicom.pixels.apply_modality_lut, pixels, frames)
        return 2 ** tables[0].LUTDescriptor[2] - 1 - pixels if inverts else pixels, 1.0, 0.0
    for picture, frame in zip(pixels, frames, strict=True) if inverts else ():
        np.subtract(-1 if frame.file.format.signed else 2**frame.file.format.bits_stored - 1, picture, out=picture)
    if len({(frame.slope, frame.intercept) for frame in frames}) == 1:
        return pixels, frames[0].slope, frames[0].intercept
    check_size(4 * pixels.size)
    values = np.empty(pixels.shape, np.float32)
    for out, picture, frame in zip(values, pixels, frames, strict=True):
        np.multiply(picture, frame.slope, out=out, dtype=np.float32)
        out += frame.intercept
    return values, 1.0, 0.0


def _looked_up(look_up: Any, pixels: NDArray[Any], frames: list[Frame]) -> NDArray[Any]:
    return np.stack([look_up(picture, frame.file.dataset) for picture, frame in zip(pixels, frames, strict=True)])


def as_displayed(values: NDArray[np.float32], frame: Frame) -> NDArray[np.float32]:
    """From 0 for black to 1 for white, by the first VOI LUT or window of `frame` (DICOM PS3.3 C.11.2)."""
    if not frame.file.format.photometric.startswith("MONOCHROME"):
        raise DataError("window=True was given, but only grey images have a window")
    holder = holder_of(frame.file, frame.index, "FrameVOILUTSequence")
    centre, width = number(holder, "WindowCenter"), number(holder, "WindowWidth")
    if tables := holder.get("VOILUTSequence"):
        shown = _through_table(values, tables[0], frame.file.syntax.is_little_endian)
    elif centre is None or width is None or width <= 0:
        low, high = values.min(), values.max()  # as viewers do
        shown = (values - low) / (high - low or 1)
    elif (function := raw_text(holder, "VOILUTFunction").upper()) == "SIGMOID":
        shown = 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    else:
        if function != "LINEAR_EXACT":
            centre, width = centre - 0.5, width - 1
        shown = np.clip((values - centre) / width + 0.5, 0, 1) if width > 0 else (values > centre).astype(np.float32)
    return np.asarray(1 - shown if frame.file.format.photometric == "MONOCHROME1" else shown, np.float32)


def _through_table(values: NDArray[np.float32], table: Any, is_little_endian: bool) -> NDArray[Any]:
    count, first, bits = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        is_packed = bits == 8 and len(entries) < 2 * (count or 2**16)
        entries = np.frombuffer(entries, "u1" if is_packed else "<u2" if is_little_endian else ">u2")
    shades = np.atleast_1d(entries).astype(np.float32) / (2**bits - 1)
    return np.asarray(shades.take(np.rint(values - first).astype(np.int32), mode="clip"))
