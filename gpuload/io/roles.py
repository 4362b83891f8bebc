"""The words by which a path says that it is an image or a mask, or which split it belongs to."""

from __future__ import annotations

import functools
import re

from gpuload.io.formats import image_suffix

IMAGE_WORD = "images?|imgs?|volumes?|scans?"
LABEL_WORD = "labels?|lbls?|masks?|segmentations?|segs?|annotations?|gt"
SPLIT_NAMES = {
    "training": {"train", "training"},
    "validation": {"val", "valid", "validation"},
    "test": {"test", "testing"},
}

# A word is a run of digits or of letters, and a capital may start a new one: `LiverMask01` has three.
_WORD = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_MASK_WORD = re.compile(rf"{LABEL_WORD}|\w+masks?|\w+segs?|segm|msk|manual|truth|groundtruth", re.IGNORECASE)
# BIDS keeps masks under `derivatives`, and may keep images under `rawdata`.
_OTHER_ROLE_WORD = re.compile(rf"{IMAGE_WORD}|imaging|ground|derivatives|rawdata", re.IGNORECASE)


def names_a_split(name: str) -> bool:
    return any(name.lower() in names for names in SPLIT_NAMES.values())


@functools.lru_cache(4096)
def names_a_mask(name: str) -> bool:
    """`name` is that of one file or folder."""
    return any(map(_MASK_WORD.fullmatch, _WORD.findall(name)))


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    """The words of `name` that say nothing of a role, in lower case: `volume-7` and `7_Mask` both give `7`."""
    words = _WORD.findall(name)
    return " ".join(w.lower() for w in words if not (_MASK_WORD.fullmatch(w) or _OTHER_ROLE_WORD.fullmatch(w)))


def image_name_of(path: str) -> str | None:
    """The path without the end of its name from a mask's word on: `a/7.png` for `a/7_mask_2.png`."""
    start, end = path.rfind("/") + 1, len(path) - len(image_suffix(path))
    words = (word for word in _WORD.finditer(path, start, end) if word.start() > start)
    word = next((word for word in words if _MASK_WORD.fullmatch(word[0])), None)
    return word and path[: word.start()].rstrip("-_. ") + path[end:]
