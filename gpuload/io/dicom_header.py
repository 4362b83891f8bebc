"""What one DICOM file says about its pixels and where they lie. No tag about the patient is ever converted."""

from __future__ import annotations

import functools
import io
import math
import os
import zlib
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.io.extras import import_extra
from gpuload.io.formats import format_of, starts_like_dicom
from gpuload.io.limits import check_size, too_short

pydicom = import_extra("pydicom", "DICOM", "pydicom imagecodecs")

Vector = tuple[float, ...]

_PIXEL_TAGS = {0x7FE00010: "PixelData", 0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData"}
_MODALITY_TAG = 0x00080060
_DEFLATED = pydicom.uid.DeflatedExplicitVRLittleEndian
_LONGEST_DEFLATED_HEADER = 16 * 1024**2
# Values longer than this stay on disk until they are asked for, and so pixels are not read with the header.
_DEFER_SIZE = 1024


@dataclass(frozen=True)
class PixelFormat:
    rows: int
    columns: int
    samples: int
    bits_allocated: int
    bits_stored: int
    signed: bool
    photometric: str
    keyword: str

    @property
    def dtype(self) -> np.dtype[Any]:
        kind = "f" if self.keyword != "PixelData" else "i" if self.signed else "u"
        return np.dtype(f"{kind}{max(1, self.bits_allocated // 8)}")

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return (self.rows, self.columns, self.samples) if self.samples > 1 else (self.rows, self.columns)

    @property
    def frame_size(self) -> int:
        return math.prod(self.frame_shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class DicomFile:
    path: str
    dataset: Any
    syntax: Any
    pixels: Any  # pydicom's raw element, which knows where the pixel data starts
    format: PixelFormat
    frame_count: int
    series_uid: str
    image_type: str


@dataclass(frozen=True, eq=False)
class Frame:
    """One picture of a file. Vectors are in DICOM's LPS millimetres."""

    file: DicomFile
    index: int
    position: Vector | None
    orientation: Vector | None  # the direction along a row, then down a column
    spacing: Vector  # along a row, down a column, and to the next slice where positions cannot tell
    slope: float
    intercept: float
    time: float


def read_header(path: str) -> DicomFile | None:
    """None for a file that is no image: a report, an index, or not DICOM at all. A damaged image raises."""
    with open(path, "rb") as file:
        start = file.peek(512)[:512]
        if not starts_like_dicom(start):
            if format_of(path) == "dicom":
                raise DataError("it does not start with a DICOM header")
            return None
        if _DEFLATED.encode() in start:
            _check_inflated_size(file, path)
        dataset = pydicom.dcmread(file, defer_size=_DEFER_SIZE, force=True)
        file_size = os.fstat(file.fileno()).st_size

    tag = next((tag for tag in _PIXEL_TAGS if tag in dataset), None)
    if tag is None:
        kind_name = pydicom.uid.UID(sop_class(dataset), validation_mode=pydicom.config.IGNORE).name
        # Passing over it could shorten a series by its first or last slice, unnoticed.
        is_image = "Image Storage" in kind_name or ("Rows" in dataset and "SpectroscopyData" not in dataset)
        if is_image or (start[128:132] == b"DICM" and _is_stub(dataset)):
            raise DamagedFileError("it ends before its pixel data does: it is truncated", path)
        return None
    if "TransferSyntaxUID" not in dataset.file_meta:  # written without the preamble, as older systems do
        uid = pydicom.uid
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    found = DicomFile(
        path,
        dataset,
        dataset.file_meta.TransferSyntaxUID,
        dataset.get_item(tag, keep_deferred=True),
        _pixel_format(dataset, _PIXEL_TAGS[tag]),
        int(number(dataset, "NumberOfFrames") or 1),
        raw_text(dataset, "SeriesInstanceUID"),
        raw_text(dataset, "ImageType").upper(),
    )
    _check_pixels_fit(found, file_size)
    return found


def modality_of(path: str) -> str:
    """From the start of the file alone, which is quick. Empty if that is not DICOM."""
    try:
        with open(path, "rb") as file:
            if not starts_like_dicom(file.peek(132)):
                return ""
            start = pydicom.filereader.read_partial(file, lambda tag, *_: tag > _MODALITY_TAG, force=True)
        return raw_text(start, "Modality")
    except Exception:  # reading the file names the cause
        return ""


def frames_of(file: DicomFile) -> list[Frame]:
    dataset = file.dataset
    if "PerFrameFunctionalGroupsSequence" in dataset:
        own_groups = dataset.PerFrameFunctionalGroupsSequence
        if len(own_groups) != file.frame_count:
            raise DataError(f"it has {file.frame_count} frames but describes {len(own_groups)}", file.path)
        return [_frame(file, index) for index in range(file.frame_count)]
    first = _frame(file, 0)
    if file.frame_count == 1:
        return [first]
    # Older multi-frame files (doses, SPECT) place the first frame only.
    offsets = np.array(_numbers(dataset, "GridFrameOffsetVector") or range(file.frame_count), np.float64)
    if "GridFrameOffsetVector" not in dataset:
        offsets *= math.copysign(first.spacing[2], number(dataset, "SpacingBetweenSlices") or 1)
    if len(offsets) != file.frame_count:
        raise DataError(f"it has {file.frame_count} frames but {len(offsets)} frame offsets", file.path)
    orientation = first.orientation or (1, 0, 0, 0, 1, 0)
    positions = (first.position or 0) + np.outer(offsets - offsets[0], np.cross(orientation[:3], orientation[3:]))
    return [
        Frame(file, index, tuple(position), orientation, first.spacing, first.slope, first.intercept, 0)
        for index, position in enumerate(positions)
    ]


def raw_text(dataset: Any, keyword: str) -> str:
    """An ASCII value without pydicom's validation, which is slow and warns about each anonymised UID."""
    element = dataset.get_item(pydicom.datadict.keyword_dict[keyword])
    value = None if element is None else element.value
    if isinstance(value, bytes):
        return value.decode("latin-1").strip("\0 ")
    if isinstance(value, pydicom.multival.MultiValue):
        return "\\".join(map(str, value))
    return "" if value is None else str(value)


def _numbers(dataset: Any, keyword: str) -> Vector:
    """A value of one of the types that DICOM writes as decimal text."""
    text = raw_text(dataset, keyword)
    try:
        values = tuple(map(float, text.split("\\"))) if text.strip("\\ ") else ()
    except ValueError:
        values = (math.nan,)
    if not all(map(math.isfinite, values)):
        raise DataError(f"its {keyword} is not made of numbers")
    return values


def number(dataset: Any, keyword: str) -> float | None:
    return next(iter(_numbers(dataset, keyword)), None)


def _groups(dataset: Any, index: int) -> list[Any]:
    own = [dataset.PerFrameFunctionalGroupsSequence[index]] if "PerFrameFunctionalGroupsSequence" in dataset else []
    return own + (list(dataset.SharedFunctionalGroupsSequence) if "SharedFunctionalGroupsSequence" in dataset else [])


def _holder(dataset: Any, groups: list[Any], sequence: str) -> Any:
    return next((items[0] for group in groups if (items := group.get(sequence))), dataset)


def holder_of(file: DicomFile, index: int, sequence: str) -> Any:
    """Enhanced files keep a value in `sequence`, with the frame or with all frames; the others at the top level."""
    return _holder(file.dataset, _groups(file.dataset, index), sequence)


def _frame(file: DicomFile, index: int) -> Frame:
    dataset = file.dataset
    groups = _groups(dataset, index)
    holder = functools.partial(_holder, dataset, groups)
    place, plane = holder("PlanePositionSequence"), holder("PlaneOrientationSequence")
    if file.frame_count > 1 and not groups and dataset.get("DetectorInformationSequence"):
        place = plane = dataset.DetectorInformationSequence[0]
    position, orientation = _numbers(place, "ImagePositionPatient"), _numbers(plane, "ImageOrientationPatient")
    measures, rescale = holder("PixelMeasuresSequence"), holder("PixelValueTransformationSequence")
    pixel = _numbers(measures, "PixelSpacing") or _numbers(dataset, "ImagerPixelSpacing")
    step = (
        number(measures, "SpacingBetweenSlices")
        or number(dataset, "SpacingBetweenSlices")
        or number(measures, "SliceThickness")
    )
    time = holder("FrameContentSequence").get("TemporalPositionIndex") if groups else None
    return Frame(
        file,
        index,
        position if len(position) == 3 else None,
        orientation if len(orientation) == 6 and any(orientation) else None,
        (*(pixel[::-1] if len(pixel) == 2 and all(pixel) else (1.0, 1.0)), abs(step or 1.0)),
        number(rescale, "RescaleSlope") or number(dataset, "DoseGridScaling") or 1.0,
        number(rescale, "RescaleIntercept") or 0.0,
        time or number(dataset, "TemporalPositionIdentifier") or 0,
    )


def sop_class(dataset: Any) -> str:
    """Some anonymisers leave it only in the file's meta information."""
    return raw_text(dataset, "SOPClassUID") or raw_text(dataset.file_meta, "MediaStorageSOPClassUID")


def instance_number(file: DicomFile) -> float:
    return number(file.dataset, "InstanceNumber") or 0


def _pixel_format(dataset: Any, keyword: str) -> PixelFormat:
    sizes = {name: dataset.get(name) for name in ("Rows", "Columns", "BitsAllocated")}
    if missing := [name for name, value in sizes.items() if not isinstance(value, int) or value < 1]:
        raise DataError(f"it has pixel data but no usable {missing[0]}")
    rows, columns, bits = sizes.values()
    return PixelFormat(
        rows,
        columns,
        dataset.get("SamplesPerPixel") or 1,
        bits,
        min(dataset.get("BitsStored") or bits, bits),
        dataset.get("PixelRepresentation") == 1,
        raw_text(dataset, "PhotometricInterpretation") or "MONOCHROME2",
        keyword,
    )


def _is_stub(dataset: Any) -> bool:
    """Every whole DICOM object belongs to a series, except the index of a file set."""
    return "SeriesInstanceUID" not in dataset and "DirectoryRecordSequence" not in dataset


def _check_pixels_fit(file: DicomFile, file_size: int) -> None:
    check_size(file.frame_count * file.format.frame_size)
    if not file.syntax.is_transfer_syntax:
        raise DataError("its pixels are in a vendor's private transfer syntax")
    if file.syntax.is_compressed:
        if not 0 < file.frame_count <= file_size // 8:  # each frame starts with an 8-byte item tag
            raise DamagedFileError(f"the header describes {file.frame_count:,} frames, which the file cannot hold")
        return
    samples = 2 if file.format.photometric == "YBR_FULL_422" else file.format.samples
    claimed = file.frame_count * file.format.rows * file.format.columns * samples * file.format.bits_allocated // 8
    held = (
        file.pixels.length if file.syntax == _DEFLATED else min(file.pixels.length, file_size - file.pixels.value_tell)
    )
    if not 0 < claimed <= held:
        raise too_short(claimed, held)


def _check_inflated_size(file: BinaryIO, path: str) -> None:
    """pydicom inflates a deflated file whole, however large it turns out. So measure it first, against its header."""
    file.seek(144 + pydicom.filereader.read_file_meta_info(path).FileMetaInformationGroupLength)
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    start = inflater.decompress(file.read(), _LONGEST_DEFLATED_HEADER)
    file.seek(0)
    if len(start) < _LONGEST_DEFLATED_HEADER:
        return
    header = pydicom.filereader.read_dataset(
        io.BytesIO(start), False, True, stop_when=lambda tag, *_: tag in _PIXEL_TAGS
    )
    allowed = _pixel_format(header, "PixelData").frame_size * int(number(header, "NumberOfFrames") or 1)
    check_size(allowed)
    while block := inflater.decompress(inflater.unconsumed_tail, _LONGEST_DEFLATED_HEADER):
        if (allowed := allowed - len(block)) < 0:
            raise DataError("the file holds far more data than its header describes")
