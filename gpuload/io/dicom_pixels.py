"""The stored pixels of DICOM frames. Compressed ones go to imagecodecs, which releases the GIL; pydicom's do not."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.io.dicom_header import DicomFile, PixelFormat, pydicom
from gpuload.io.extras import import_extra
from gpuload.io.limits import too_short

FrameDecoder = Callable[[NDArray[Any]], None]

_uid = pydicom.uid
_DIRECT_SYNTAXES = (_uid.ImplicitVRLittleEndian, _uid.ExplicitVRLittleEndian)
_LOSSY_JPEG_SYNTAXES = (_uid.JPEGBaseline8Bit, _uid.JPEGExtended12Bit)
_END_OF_IMAGE = b"\xff\xd9"
_JPEG2000_SIZE_MARKER = b"\xff\x4f\xff\x51"


def frame_decoders(file: DicomFile) -> list[FrameDecoder]:
    """For each frame, a function that fills an array of the frame's shape and dtype. They may run in parallel."""
    layout, indices = file.format, range(file.frame_count)
    if file.syntax in _DIRECT_SYNTAXES and layout.samples == 1 and layout.bits_allocated >= 8:
        return [functools.partial(_read_directly, file, index) for index in indices]
    if not file.syntax.is_compressed:
        frames = pydicom.pixels.pixel_array(file.dataset).reshape(-1, *layout.frame_shape)
        return [functools.partial(np.copyto, src=frames[index]) for index in indices]
    with open(file.path, "rb") as stream:
        stream.seek(file.pixels.value_tell)
        encoded = list(pydicom.encaps.generate_frames(stream, number_of_frames=file.frame_count))
    if len(encoded) != file.frame_count:
        kind = DamagedFileError if len(encoded) < file.frame_count else DataError
        raise kind(f"the header describes {file.frame_count} frames but the file holds {len(encoded)}")
    return [functools.partial(_decompress, file, data) for data in encoded]


def _read_directly(file: DicomFile, index: int, out: NDArray[Any]) -> None:
    with open(file.path, "rb") as stream:
        stream.seek(file.pixels.value_tell + index * out.nbytes)
        if (count := stream.readinto(out.data)) != out.nbytes:
            raise too_short(out.nbytes, count)
    _keep_stored_bits(out, file.format.bits_stored)


def _keep_stored_bits(pixels: NDArray[Any], bits: int) -> None:
    """Clears what lies above the stored bits, such as an overlay, and extends the sign of signed pixels."""
    if spare := 8 * pixels.itemsize - bits:
        pixels <<= spare
        pixels >>= spare


def _decompress(file: DicomFile, data: bytes, out: NDArray[Any]) -> None:
    codecs = import_extra("imagecodecs", "compressed DICOM", "imagecodecs")
    layout, syntax = file.format, file.syntax
    is_ybr = layout.photometric.startswith("YBR_FULL")
    bits = layout.bits_stored
    if syntax == _uid.RLELossless:
        planes = np.frombuffer(codecs.dicomrle_decode(data, out.dtype), out.dtype)
        out[...] = planes.reshape(layout.samples, -1)[:, : layout.rows * layout.columns].T.reshape(out.shape)
    elif syntax in _uid.JPEG2000TransferSyntaxes:
        _check_jpeg2000_size(data, layout)
        out[...] = codecs.jpeg2k_decode(data, numthreads=1)
        bits = min(pydicom.pixels.utils.get_j2k_parameters(data).get("precision", bits), layout.bits_allocated)
    elif syntax in _uid.JPEGLSTransferSyntaxes:
        _decode_jpeg(codecs.jpegls_decode, data, out)
    elif syntax in _uid.JPEGTransferSyntaxes:
        colours = {}
        if layout.samples == 3:
            # A JFIF marker means YCbCr even where the header says RGB. libjpeg converts that for lossy data only.
            converts = syntax in _LOSSY_JPEG_SYNTAXES and (is_ybr or data[6:10] == b"JFIF")
            colours = {"colorspace": "YCbCr" if converts else "RGB", "outcolorspace": "RGB"}
            is_ybr = is_ybr and not converts
        _decode_jpeg(functools.partial(codecs.jpeg8_decode, **colours), data, out)
    else:
        raise DataError(f"its pixels are compressed as {syntax.name}, which gpuload does not decode")
    if is_ybr:
        out[...] = pydicom.pixels.convert_color_space(out, "YBR_FULL", "RGB")
    elif layout.signed or syntax == _uid.RLELossless:
        _keep_stored_bits(out, bits)


def _decode_jpeg(decoder: Callable[..., NDArray[Any]], data: bytes, out: NDArray[Any]) -> None:
    if _END_OF_IMAGE not in data[-16:] and not data.rstrip(b"\0").endswith(_END_OF_IMAGE):
        raise DamagedFileError("a compressed frame is cut off")  # libjpeg would fill the rest with grey
    # Given `out`, the decoder refuses a picture of any other size or depth before it allocates.
    try:
        decoder(data, out=out.view(f"u{out.itemsize}"))
    except ValueError:
        try:  # 8-bit data may be declared as 16 bits allocated
            out[...] = decoder(data, out=np.empty(out.shape, np.uint8))
        except ValueError as error:
            raise DataError("a compressed frame has another size or depth than the header describes") from error


def _check_jpeg2000_size(data: bytes, layout: PixelFormat) -> None:
    """OpenJPEG allocates whatever size the compressed data claims."""
    if (start := data.find(_JPEG2000_SIZE_MARKER)) < 0:
        raise DataError("a compressed frame is not JPEG 2000 data")
    right, bottom, left, top = struct.unpack_from(">4I", data, start + 8)
    (samples,) = struct.unpack_from(">H", data, start + 40)
    if (bottom - top, right - left, samples) != (layout.rows, layout.columns, layout.samples):
        raise DataError("a compressed frame has another size or depth than the header describes")
