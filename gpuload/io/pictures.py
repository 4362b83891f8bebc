"""PNG, JPEG, TIFF and BMP through Pillow, with axes (width, height) as in MONAI."""

from __future__ import annotations

import os
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageMode, UnidentifiedImageError

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io.limits import check_size

# Content decides among these, since a JPEG named .png is common. No other Pillow plugin sees the file.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF")
_IDENTITY = np.eye(4)


def decode(path: str) -> StoredImage:
    with open(path, "rb") as file:
        picture = _open(file)
        check_size(_decoded_size(picture))
        if picture.format == "PNG":
            picture.verify()  # decoding alone skips the checksums of the pixel chunks
            picture = _open(file)
        pixels = _pages(picture) if _page_count(picture) > 1 else np.asarray(picture)
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8)  # not a view: Pillow's true is the byte 255
    if len(picture.getbands()) == 1:
        return StoredImage(pixels.T[None], _IDENTITY.copy(), "none")
    return StoredImage(pixels.T, _IDENTITY.copy(), "last")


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
        raise DataError("it does not start with a sound PNG, JPEG, TIFF or BMP header") from None
    except Image.DecompressionBombError:
        raise DataError(
            "the header describes more pixels than Pillow's limit. "
            "If the file is sound, raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from None


def _page_count(picture: Any) -> int:
    return int(picture.n_frames) if picture.format == "TIFF" else 1


def _decoded_size(picture: Image.Image) -> int:
    mode = ImageMode.getmode(picture.mode)
    return picture.width * picture.height * len(mode.bands) * int(mode.typestr[2:]) * _page_count(picture)


def _pages(picture: Image.Image) -> NDArray[Any]:
    """The pages of a TIFF, as the slices of a volume."""
    size, mode, first = picture.size, picture.mode, np.asarray(picture)
    volume = np.empty((_page_count(picture), *first.shape), first.dtype)
    volume[0] = first
    for page in range(1, len(volume)):
        picture.seek(page)
        if (picture.size, picture.mode) != (size, mode):
            raise DataError(
                f"its pages are not one volume: page 1 is {size} {mode} but page {page + 1} is "
                f"{picture.size} {picture.mode}"
            )
        volume[page] = np.asarray(picture)
    return volume
