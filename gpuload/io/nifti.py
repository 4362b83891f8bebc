"""NIfTI-1, NIfTI-2, Analyze and MGH. nibabel parses the header; the voxels bypass it."""

from __future__ import annotations

import functools
import logging
import math
import os
import re
from typing import Any

import nibabel
import numpy as np
from nibabel.freesurfer import mghformat
from numpy.typing import NDArray

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.image import StoredImage
from gpuload.io.extras import import_extra
from gpuload.io.geometry import checked_affine
from gpuload.io.options import ReadOptions
from gpuload.io.scaling import scales_to_whole_numbers
from gpuload.io.streams import VoxelStream

# nibabel's header classes have no type annotations.
_NIFTI1: Any = nibabel.Nifti1Header
_NIFTI2: Any = nibabel.Nifti2Header
_ANALYZE: Any = nibabel.Spm2AnalyzeHeader
_MGH: Any = mghformat.MGHHeader

_PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)
_CIFTI_INTENTS = range(3000, 3100)
_OTHER_UNITS = {1: "metres", 3: "microns"}
# nibabel reports each harmless repair of a header on stderr. A logger outside the hierarchy takes those reports.
_REPAIRS = logging.Logger("header repairs", logging.CRITICAL + 1)


def read_stored(path: str) -> tuple[Any, NDArray[Any]]:
    """nibabel's header, and the stored voxels with all of the file's axes."""
    header_path, voxels_path = _halves(path)
    with VoxelStream(header_path) as stream:
        header = _read_header(stream, path)
        shape, dtype = _layout(header)
        offset = int(header.get_data_offset())
        if voxels_path == header_path:
            stored = stream.read_voxels(max(offset, getattr(header, "single_vox_offset", 0)), shape, dtype)
        else:
            with VoxelStream(voxels_path, encoding=None if voxels_path.lower().endswith(".gz") else "raw") as second:
                stored = second.read_voxels(offset, shape, dtype)
                second.verify_checksum()
        stream.verify_checksum()
    return header, stored


def scaling(header: Any) -> tuple[float, float]:
    slope, intercept = header.get_slope_inter()
    return 1.0 if slope is None else float(slope), float(intercept or 0)


def decode(path: str, options: ReadOptions) -> StoredImage:
    header, stored = read_stored(path)
    shape = stored.shape
    affine = _affine(header, _halves(path)[0], shape[:3])
    channels = stored.reshape((*shape[:3], -1), order="F")
    if stored.dtype.names:  # RGB or RGBA, to which scaling does not apply
        colours = channels.T.view(np.uint8).reshape((*channels.T.shape, -1)).T
        return StoredImage(np.moveaxis(colours, -1, 0).reshape((-1, *shape[:3])), affine, "last")
    slope, intercept = scaling(header)
    whole = scales_to_whole_numbers(stored, slope, intercept)
    return StoredImage(np.moveaxis(channels, -1, 0), affine, "last" if shape[3:] else "none", slope, intercept, whole)


def files(path: str) -> list[str]:
    header_path, voxels_path = _halves(path)
    if header_path == voxels_path:
        return [path]
    return [header_path, voxels_path, *filter(None, [_spm_matrix_file(header_path)])]


def size_hint(path: str) -> int:
    shape, dtype = _layout(header_of(path))
    return math.prod(shape) * dtype.itemsize


def header_of(path: str) -> Any:
    with VoxelStream(_halves(path)[0]) as stream:
        return _read_header(stream, path)


def revision(path: str) -> str:
    return "qform" if sform_is_wrong(header_of(path)) else ""


def doubts(path: str) -> list[str]:
    """What `gpuload check` should say about a header that was read without an error."""
    header, found = header_of(path), []
    if sform_is_wrong(header):
        steps, spacing = (" x ".join(f"{length:.4g}" for length in lengths) for lengths in _spacings(header))
        found.append(f"its sform has steps of {steps}, but its qform and pixdim have {spacing}. The qform is used")
    if isinstance(header, _NIFTI1) and (unit := _OTHER_UNITS.get(int(header["xyzt_units"]) % 8)):
        found.append(f"its header gives lengths in {unit}, which are read as if they were millimetres")
    return found


def sform_is_wrong(header: Any) -> bool:
    """Whether the sform has other step lengths than a valid qform, whose own are those of pixdim."""
    if not (isinstance(header, _NIFTI1) and header["sform_code"] and header["qform_code"]):
        return False
    steps, spacing = _spacings(header)
    agrees = all(abs(step - length) <= 1e-3 * length for step, length in zip(steps, spacing, strict=True))
    if agrees or not all(0 < step < math.inf for step in steps):
        return False
    axes = header.get_sform()[:3, : len(steps)] / steps
    # A qform cannot hold a gantry's tilt, so a sheared sform says more, whichever way pixdim measures the slices.
    if np.abs(axes.T @ axes - np.eye(len(steps))).max() > 1e-3:
        return False
    try:
        return bool(np.isfinite(header.get_qform()).all())
    except ValueError:  # its quaternion is no rotation
        return False


def _spacings(header: Any) -> tuple[list[float], list[float]]:
    """The lengths of the sform's steps, and those of pixdim."""
    rank = min(max(int(header["dim"][0]), 1), 3)
    rows = (header[name].tolist()[:rank] for name in ("srow_x", "srow_y", "srow_z"))
    return list(map(math.hypot, *rows)), header["pixdim"].tolist()[1 : 1 + rank]


def _halves(path: str) -> tuple[str, str]:
    """The files of the header and of the voxels, which are the same file except in a .hdr/.img pair."""
    if not (match := _PAIR_SUFFIX.search(path)):
        return path, path
    is_header = match[1].lower() == "hdr"
    stem, wanted = path[: match.start()], ".img" if is_header else ".hdr"
    endings = [wanted + ".gz", wanted] if match[2] else [wanted, wanted + ".gz"]
    for ending in endings + [ending.upper() for ending in endings]:
        if os.path.isfile(other := stem + ending):
            return (path, other) if is_header else (other, path)
    os.stat(path)  # when both halves are missing, that is the fault to report
    raise DamagedFileError(f"this is one half of a pair, and {os.path.basename(stem)}{wanted} is not beside it")


def _read_header(stream: VoxelStream, path: str) -> Any:
    if path.lower().endswith((".mgz", ".mgh", ".mgh.gz")):
        block = stream.read(mghformat.DATA_OFFSET)
        if len(block) < mghformat.DATA_OFFSET or int.from_bytes(block[:4], "big") != 1:
            raise DamagedFileError("it does not start with an MGH header")
        return _MGH(block[: mghformat.header_dtype.itemsize])

    block = stream.read(_NIFTI1.sizeof_hdr)
    if _NIFTI2.sizeof_hdr in (int.from_bytes(block[:4], "little"), int.from_bytes(block[:4], "big")):
        block += stream.read(_NIFTI2.sizeof_hdr - len(block))
    header = _parsed(block, bool(_PAIR_SUFFIX.search(path)))
    # nibabel moves the origin of an Analyze header by a voxel each time that it works out the affine.
    return header.copy() if isinstance(header, _ANALYZE) else header


# A fill looks at a header for the cache's key, and again to decode. Parsing takes as long as inflating a small scan.
@functools.lru_cache(4096)
def _parsed(block: bytes, is_pair: bool) -> Any:
    """nibabel's header, which callers share and so must not change."""
    kinds = [_NIFTI2, _NIFTI1, _ANALYZE] if is_pair else [_NIFTI2, _NIFTI1]
    for kind in kinds:
        if kind.may_contain_header(block):
            header = kind(block, check=False)
            if kind is not _ANALYZE and header["sform_code"] and not all(_spacings(header)[1]):
                header["qform_code"] = 0  # nibabel is about to replace a spacing of 0 with 1, which is no measurement
            header.check_fix(logger=_REPAIRS, error_level=logging.ERROR)
            return header
    # Other formats have files named .hdr and .img too.
    raise (DataError if _ANALYZE in kinds else DamagedFileError)("it does not start with a NIfTI header")


def _layout(header: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if isinstance(header, _NIFTI1) and int(header["intent_code"]) in _CIFTI_INTENTS:
        raise DataError("it is a CIFTI matrix, not a grid of voxels")
    return tuple(int(length) for length in header.get_data_shape()), header.get_data_dtype()


def _affine(header: Any, header_path: str, spatial_shape: tuple[int, ...]) -> NDArray[np.float64]:
    if isinstance(header, _ANALYZE) and _spm_matrix_file(header_path):
        import_extra("scipy", "the .mat file of an Analyze image", "scipy")
        return checked_affine(nibabel.Spm2AnalyzeImage.from_filename(header_path).affine, spatial_shape)
    if sform_is_wrong(header):
        return checked_affine(header.get_qform(), spatial_shape)
    try:
        return checked_affine(header.get_best_affine(), spatial_shape)
    except DataError:
        if not (isinstance(header, _NIFTI1) and header["sform_code"] and header["qform_code"]):
            raise
        return checked_affine(header.get_qform(), spatial_shape)


def _spm_matrix_file(header_path: str) -> str | None:
    """Analyze has no orientation, so SPM keeps it in a third file."""
    path = _PAIR_SUFFIX.sub(r".mat\2", header_path)
    return path if os.path.isfile(path) else None
