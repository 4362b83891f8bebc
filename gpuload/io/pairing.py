"""Pairs masks with images where both lie in one tree of folders.

A mask goes with the image that has its path, but for words such as `mask` and `image`. If no mask has such an image,
each goes with the images of its case, which is the nearest folder above it that holds any. Where neither gives every
file a partner beyond doubt, the error shows patterns to list the files by.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from typing import NamedTuple

from gpuload.core.errors import DataError
from gpuload.io.formats import format_of, image_suffix
from gpuload.io.listing import stem_of, whole_or_raise
from gpuload.io.paths import Sample, first_few
from gpuload.io.patterns import matched
from gpuload.io.roles import names_a_mask, plain_name

_FILES_SAMPLED = 64
_MASKS_TRIED_FOR_A_PATTERN = 6
# More images than this in each case are more likely its slices or frames.
_MOST_CHANNELS = 8


class _File(NamedTuple):
    """`folders` and `name` are plain names. A folder that only says `labels` or `images` is left out."""

    path: str
    folders: tuple[str, ...]
    name: str


def samples_with_masks(folder: str, paths: list[str]) -> list[Sample] | None:
    """None if there is no mask among `paths`, which are images under `folder`."""
    # A word in a folder that holds all the files describes the dataset, and not a file.
    shared = len(os.path.commonpath([os.path.dirname(path) for path in paths]).rstrip(os.sep)) + 1 if paths else 0
    parts = [path[shared : len(path) - len(image_suffix(path))].split(os.sep) for path in paths]
    by_content = _dicom_masks(paths)
    is_mask = [any(map(names_a_mask, own)) or path in by_content for path, own in zip(paths, parts, strict=True)]
    if not any(is_mask):
        return None
    images: list[_File] = []
    masks: list[_File] = []
    for path, (*folders, name), masked in zip(paths, parts, is_mask, strict=True):
        (masks if masked else images).append(
            _File(path, tuple(filter(None, map(plain_name, folders))), plain_name(name))
        )
    if not images:
        raise DataError(
            f"every file in it seems to be a mask, such as {os.path.relpath(paths[0], folder)}. If they are images, "
            f"say so with paths={json.dumps({'image': _any_like(paths[0], folder)})}",
            folder,
        )
    samples, faults = _by_name(images, masks) or _by_folder(images, masks)
    return whole_or_raise(samples, faults, folder, _advice(folder, images, masks) if faults else "")


def _dicom_masks(paths: list[str]) -> set[str]:
    """Their content tells. A folder of many radiographs is opened file by file only if a sample of it has a mask."""
    by_folder: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        if format_of(path) in (None, "dicom"):
            by_folder[os.path.dirname(path)].append(path)
    if not by_folder:
        return set()
    from gpuload.io.dicom_series import is_mask_file

    mixed = [own for own in by_folder.values() if any(map(is_mask_file, own[:: len(own) // _FILES_SAMPLED | 1]))]
    return {path for own in mixed for path in own if is_mask_file(path)}


def _by_name(images: list[_File], masks: list[_File]) -> tuple[list[Sample], list[DataError]] | None:
    named: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for role, files in enumerate((images, masks)):
        for file in files:
            named[file.folders, file.name][role].append(file.path)
    if not any(all(group) for group in named.values()):
        return None
    samples, faults = [], []
    for own_images, own_masks in named.values():
        if len(own_images) == len(own_masks) == 1:
            samples.append({"image": own_images[0], "label": own_masks[0]})
        else:
            faults += _unpaired(own_images, own_masks)
    return samples, faults


def _unpaired(images: list[str], masks: list[str]) -> list[DataError]:
    if not images:
        return [DataError("no image matches this label", path) for path in masks]
    if not masks:
        return [DataError("no label matches this image", path) for path in images]
    others = first_few([os.path.basename(path) for path in (*images[1:], *masks)])
    return [DataError(f"it is not clear how it goes with {others}", images[0])]


def _by_folder(images: list[_File], masks: list[_File]) -> tuple[list[Sample], list[DataError]]:
    holders = {image.folders[:depth] for image in images for depth in range(len(image.folders) + 1)}
    cases: dict[tuple[str, ...], tuple[list[_File], list[_File]]] = defaultdict(lambda: ([], []))
    for mask in masks:
        cases[next(filter(holders.__contains__, _folders_above(mask)))][1].append(mask)
    faults = []
    for image in images:
        if (case := next(filter(cases.__contains__, _folders_above(image)), None)) is None:
            faults += _unpaired([image.path], [])
        else:
            cases[case][0].append(image)

    # Several files become channels only if every case names them alike, for then they are kinds and not scans.
    kinds = {case: [_kinds(case, files) for files in roles] for case, roles in cases.items()}
    first = next(iter(kinds.values()))
    is_sure = all(
        [sorted(own) for own in kinds[case]] == [sorted(own) for own in first]
        and all(len(own) == len(files) > 0 for own, files in zip(kinds[case], cases[case], strict=True))
        for case in cases
    ) and (len(cases) > 1 or len(images) == 1)
    if not is_sure or len(first[0]) > _MOST_CHANNELS or _has_a_mask_for_each_image(*first):
        for own_images, own_masks in cases.values():
            faults += _unpaired([file.path for file in own_images], [file.path for file in own_masks])
        return [], faults
    samples = []
    for case in sorted(cases, key=lambda case: cases[case][0][0].path):
        channels = [[own[kind] for kind in sorted(own)] for own in kinds[case]]
        samples.append({key: p if len(p) > 1 else p[0] for key, p in zip(("image", "label"), channels, strict=True)})
    return samples, faults


def _has_a_mask_for_each_image(images: dict[str, str], masks: dict[str, str]) -> bool:
    """`ct_1` and `ct_2` beside `mask_1` and `mask_2` may well be two samples, and not the channels of one."""
    words = [set(kind.split()) for kind in images]
    return len(images) == len(masks) > 1 and all(any(set(kind.split()) <= own for own in words) for kind in masks)


def _folders_above(file: _File) -> list[tuple[str, ...]]:
    """The nearest comes first."""
    return [file.folders[:depth] for depth in range(len(file.folders), -1, -1)]


def _kinds(case: tuple[str, ...], files: list[_File]) -> dict[str, str]:
    """The paths by what is left of their names without that of their case. A file on its own needs no name."""
    if len(files) == 1:
        return {"": files[0].path}
    kinds = {}
    for file in files:
        kind = f" {' / '.join([*file.folders[len(case) :], file.name])} "
        for name in case:
            kind = kind.replace(f" {name} ", " ")
        kinds[kind.strip()] = file.path
    return kinds


def _any_like(path: str, folder: str) -> str:
    depth = os.path.relpath(path, folder).count(os.sep)
    return (
        "".join(f"{{folder{level + 1}}}/" for level in range(depth))
        + "{name}"
        + path[len(path) - len(image_suffix(path)) :]
    )


def _advice(folder: str, images: list[_File], masks: list[_File]) -> str:
    """Of the patterns that a few masks suggest, the ones that list most samples."""
    image_names, mask_names = (
        [file.path[len(folder) :].lstrip(os.sep).replace(os.sep, "/") for file in files] for files in (images, masks)
    )
    tried = []
    for word in (re.compile(r"(\d+|[^\W\d_]+)"), re.compile(r"([^\W_]+)")):
        everywhere = set.intersection(*(set(word.findall(name)) for name in mask_names))
        for mask in mask_names[:: len(mask_names) // _MASKS_TRIED_FOR_A_PATTERN | 1][:_MASKS_TRIED_FOR_A_PATTERN]:
            words = set(word.findall(mask))
            image = max(image_names, key=lambda name: len(words.intersection(word.findall(name))))
            varying = [w for w in dict.fromkeys(word.findall(image)) if w in words and w not in everywhere]
            if not varying and plain_name(stem_of(image)) != plain_name(stem_of(mask)):
                continue  # nothing says that these two go together
            fields = {w: f"{{id{number + 1 if number else ''}}}" for number, w in enumerate(varying)}
            pair = ["".join(fields.get(part, part) for part in word.split(name)) for name in (image, mask)]
            try:
                listed = {"image": pair[:1], "label": pair[1:]}
                samples, faults = matched(folder, listed, dict(zip(pair, (image_names, mask_names), strict=True)))
            except DataError:  # a name holds a brace or a star
                continue
            tried.append((-len(samples), len(faults), len("".join(pair)), pair))
    fewer, _, _, (image, label) = min(tried, default=(0, 0, 0, ["{id}/image.nii.gz", "{id}/mask.nii.gz"]))
    patterns = json.dumps({"image": image, "label": label}, ensure_ascii=False)
    effect = (
        f". These list {-fewer} of the {len(images)} images and of the {len(masks)} masks:" if fewer else " such as"
    )
    return f"To say which files go together, give patterns{effect} paths={patterns}"
