"""PNG, JPEG, TIFF, BMP and GIF through Pillow, with axes (width, height) as in MONAI."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageMode, UnidentifiedImageError

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.image import StoredImage
from gpuload.io.extras import import_extra
from gpuload.io.limits import BEST_DEFLATE_RATIO, check_size
from gpuload.io.options import ReadOptions

# Content decides among these, since a JPEG named .png is common. No other Pillow plugin sees the file.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "GIF")
_IDENTITY = np.eye(4)
# At best a pixel takes one bit, before PNG's deflate; in JPEG, a block of 8 x 8 pixels does.
_MOST_PIXELS_PER_BYTE = {"BMP": 8, "PNG": 8 * BEST_DEFLATE_RATIO, "JPEG": 8 * 64}
_SMALL_PICTURE = 512 * 512
# Pillow would keep only the high byte of these.
_DEEP_COLOUR_PNG = ("RGB;16B", "RGBA;16B", "LA;16B")
_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601, as in Pillow
_TIFF_BITS, _TIFF_PLANAR, _TIFF_SAMPLE_FORMAT = 258, 284, 339


def decode(path: str, options: ReadOptions) -> StoredImage:
    with open(path, "rb") as file:
        picture = _open(file)
        check_size(_decoded_size(picture))
        _check_pixels_fit(picture, file)
        if picture.format == "PNG":
            picture.verify()  # decoding alone skips the checksums of the pixel chunks
            picture = _open(file)
        elif picture.format == "GIF" and getattr(picture, "is_animated", False):
            raise DataError("it is an animated GIF, of which only one frame would be read. Save it as a TIFF of pages")
        read_page = functools.partial(_pixels_in_mode, picture, file, options.picture_mode)
        pixels = _pages(picture, read_page) if _page_count(picture) > 1 else read_page()
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8)  # not a view: Pillow's true is the byte 255
    if len(options.picture_mode or picture.getbands()) == 1:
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
        raise DataError("it is damaged, or is not a kind of PNG, JPEG, TIFF, BMP or GIF that Pillow reads") from None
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


def _pixels_in_mode(picture: Any, file: BinaryIO, mode: str | None) -> NDArray[Any]:
    """As Pillow's `convert`, except that more than 8 bits are kept, where Pillow would clip them."""
    if mode is None:
        return _pixels(picture, file)
    pixels = _pixels(picture, file)
    if pixels.dtype in (np.uint8, bool):
        return np.asarray(picture.convert(mode))
    if pixels.ndim == 3 and pixels.shape[2] > 2:
        return pixels[..., :3] if mode == "RGB" else np.rint(pixels[..., :3] @ _LUMA).astype(pixels.dtype)
    grey = pixels if pixels.ndim == 2 else pixels[..., 0]
    return grey if mode == "L" else np.stack([grey] * 3, axis=-1)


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


def _pages(picture: Image.Image, read_page: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """The pages of a TIFF, as the slices of a volume."""
    size, mode, first = picture.size, picture.mode, read_page()
    volume = np.empty((_page_count(picture), *first.shape), first.dtype)
    volume[0] = first
    for page in range(1, len(volume)):
        picture.seek(page)
        if (picture.size, picture.mode) != (size, mode):
            raise DataError(
                f"its pages are not one volume: page 1 is {size} {mode} but page {page + 1} is "
                f"{picture.size} {picture.mode}"
            )
        volume[page] = read_page()
    return volume
