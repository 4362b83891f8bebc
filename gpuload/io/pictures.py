"""PNG, JPEG, TIFF and BMP through Pillow, with axes (width, height) as in MONAI."""

from __future__ import annotations

import math
import os
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageMode, UnidentifiedImageError

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.image import StoredImage
from gpuload.io.extras import import_extra
from gpuload.io.limits import BEST_DEFLATE_RATIO, check_size

# Content decides among these, since a JPEG named .png is common. No other Pillow plugin sees the file.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF")
_IDENTITY = np.eye(4)
# At best a pixel takes one bit, before PNG's deflate; in JPEG, a block of 8 x 8 pixels does.
_MOST_PIXELS_PER_BYTE = {"BMP": 8, "PNG": 8 * BEST_DEFLATE_RATIO, "JPEG": 8 * 64}
_SMALL_PICTURE = 512 * 512
# Pillow would keep only the high byte of these.
_DEEP_COLOUR_PNG = ("RGB;16B", "RGBA;16B", "LA;16B")
_TIFF_BITS, _TIFF_PLANAR, _TIFF_SAMPLE_FORMAT = 258, 284, 339


def decode(path: str) -> StoredImage:
    with open(path, "rb") as file:
        picture = _open(file)
        check_size(_decoded_size(picture))
        _check_pixels_fit(picture, file)
        if picture.format == "PNG":
            picture.verify()  # decoding alone skips the checksums of the pixel chunks
            picture = _open(file)
        pixels = _pages(picture, file) if _page_count(picture) > 1 else _pixels(picture, file)
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8)  # not a view: Pillow's true is the byte 255
    if len(picture.getbands()) == 1:
        return StoredImage(pixels.T[None], _IDENTITY.copy(), "none")
    return StoredImage(pixels.T, _IDENTITY.copy(), "last")


def as_pillow_reads(path: str) -> NDArray[Any]:
    """What NumPy makes of `Image.open(path)`, under Pillow's own settings. Damage raises, unless those allow it."""
    with open(path, "rb") as file:
        picture = Image.open(file)
        if not ImageFile.LOAD_TRUNCATED_IMAGES:
            _check_pixels_fit(picture, file)
            if picture.format == "PNG":
                picture.verify()
                picture = Image.open(file)
        return np.asarray(picture)


def has_deep_colour(path: str) -> bool:
    """Whether it is a PNG of which Pillow would drop the low bytes. Cheaper than opening the picture."""
    with open(path, "rb") as file:
        start = file.read(26)
    return start[12:16] == b"IHDR" and start[24] == 16 and start[25] != 0


def files(path: str) -> list[str]:
    return [path]


def size_hint(path: str) -> int:
    # Opening a small picture costs a third of decoding it, and it cannot matter to a memory cap.
    if (stored_size := os.path.getsize(path)) < 16 * 1024:
        return 16 * stored_size
    with open(path, "rb") as file:
        return _decoded_size(_open(file))


def _open(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise DataError("it is damaged, or is not a kind of PNG, JPEG, TIFF or BMP that Pillow reads") from None
    except Image.DecompressionBombError:
        raise DataError(
            "the header describes more pixels than Pillow's limit. "
            "If the file is sound, raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from None


def _check_pixels_fit(picture: Image.Image, file: BinaryIO) -> None:
    """Pillow allocates what the header claims, and pads a JPEG that ends early with grey."""
    if (pixels := picture.width * picture.height) < _SMALL_PICTURE or picture.info.get("compression"):
        return
    stored_size = os.fstat(file.fileno()).st_size
    if pixels > stored_size * _MOST_PIXELS_PER_BYTE.get(str(picture.format), math.inf):
        raise DamagedFileError(
            f"the header describes {pixels:,} pixels, which a file of {stored_size:,} bytes cannot hold"
        )


def _page_count(picture: Any) -> int:
    return int(picture.n_frames) if picture.format == "TIFF" else 1


def _decoded_size(picture: Image.Image) -> int:
    mode = ImageMode.getmode(picture.mode)
    return picture.width * picture.height * len(mode.bands) * int(mode.typestr[2:]) * _page_count(picture)


def _pixels(picture: Any, file: BinaryIO) -> NDArray[Any]:
    if picture.format == "PNG" and picture.tile[0][3] in _DEEP_COLOUR_PNG:
        file.seek(0)
        return np.asarray(import_extra("imagecodecs", "16-bit colour PNG", "imagecodecs").png_decode(file.read()))
    if picture.format != "TIFF":
        return np.asarray(picture)
    bits = max(picture.tag_v2.get(_TIFF_BITS, (1,)))
    kind = "i" if 2 in picture.tag_v2.get(_TIFF_SAMPLE_FORMAT, ()) else "u"
    if bits > 8 and len(picture.getbands()) > 1:
        file.seek(0)
        codecs = import_extra("imagecodecs", "16-bit colour TIFF", "imagecodecs")
        pixels = np.asarray(codecs.tiff_decode(file.read(), picture.tell()))
        return np.moveaxis(pixels, 0, -1) if picture.tag_v2.get(_TIFF_PLANAR) == 2 else pixels
    pixels = np.asarray(picture)
    # Pillow has no modes for int8 and uint32. It passes their bits on under the other sign.
    return pixels.view(f"{kind}{pixels.itemsize}") if (picture.mode, bits) in (("L", 8), ("I", 32)) else pixels


def _pages(picture: Image.Image, file: BinaryIO) -> NDArray[Any]:
    """The pages of a TIFF, as the slices of a volume."""
    size, mode, first = picture.size, picture.mode, _pixels(picture, file)
    volume = np.empty((_page_count(picture), *first.shape), first.dtype)
    volume[0] = first
    for page in range(1, len(volume)):
        picture.seek(page)
        if (picture.size, picture.mode) != (size, mode):
            raise DataError(
                f"its pages are not one volume: page 1 is {size} {mode} but page {page + 1} is "
                f"{picture.size} {picture.mode}"
            )
        volume[page] = _pixels(picture, file)
    return volume
