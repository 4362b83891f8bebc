"""Lists of samples from the way folders are laid out: pairs, nnU-Net's channels, or a folder per class."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict

from gpuload.core.errors import DataError
from gpuload.io.formats import image_suffix
from gpuload.io.listing import images_in, whole_or_raise
from gpuload.io.pairing import samples_with_masks
from gpuload.io.paths import Sample, first_few, visible_entries
from gpuload.io.roles import IMAGE_WORD, LABEL_WORD, SPLIT_NAMES, names_a_mask, names_a_split

_ROLE_WORD = re.compile(rf"^({IMAGE_WORD}|{LABEL_WORD})[-_. ]*|[-_. ]*({IMAGE_WORD}|{LABEL_WORD})$", re.IGNORECASE)
_CHANNEL = re.compile(r".+_\d{4}")
_SECTION_ENDINGS = {"training": "(tr)?", "validation": "val?", "test": "ts"}
_ADVICE = 'Say which files are meant, as in paths={"image": "images/{id}.png", "label": "labels/{id}.png"}'


def samples_in_folder(folder: str, section: str, root: str | None = None) -> list[Sample]:
    """`root` is the folder that the user named, if `folder` lies under it. Patterns in errors start there."""
    root = root or folder
    subfolders = {entry.name: entry.path for entry in visible_entries(folder) if entry.is_dir()}
    ending = _SECTION_ENDINGS.get(section, re.escape(section))
    images = _one_named(subfolders, f"({IMAGE_WORD}){ending}", folder)
    labels = _one_named(subfolders, f"({LABEL_WORD}){ending}", folder)
    if images and labels:
        # Beside other labels, `mask` may well hold the field of view.
        rivals = [name for name in subfolders if names_a_mask(name) and "mask" not in name.lower()]
        if rivals and os.path.basename(labels).lower() in ("mask", "masks"):
            raise DataError(f"either of {os.path.basename(labels)} and {rivals[0]} could be meant. {_ADVICE}", folder)
        return paired_samples(images, labels)
    if images:
        return _samples_in_image_folder(images, root)
    if split := _one_named(subfolders, "|".join(SPLIT_NAMES.get(section, [re.escape(section)])), folder):
        return _numbered_over_all_splits(samples_in_folder(split, "training", root), subfolders)
    if section != "training":
        raise DataError(f"it has no subfolder for the section {section!r}", folder)

    found = images_in(folder)
    if paired := samples_with_masks(root, found):
        return paired
    by_class: dict[str, list[str]] = defaultdict(list)
    for path in found:
        top, _, rest = path[len(folder) :].lstrip(os.sep).partition(os.sep)
        by_class[top if rest else ""].append(path)
    loose = by_class.pop("", [])
    if not by_class:
        return [{"image": path} for path in loose]
    if len(loose) >= len(found) / 2:
        raise DataError(
            f"it holds both images and subfolders of images ({first_few(list(by_class))}). {_ADVICE}", folder
        )
    _refuse_case_folders(folder, by_class, root)
    return [
        {"image": path, "label": label, "class_name": name}
        for label, (name, paths) in enumerate(by_class.items())
        for path in paths
    ]


def _refuse_case_folders(folder: str, by_class: dict[str, list[str]], root: str) -> None:
    """Numbered folders that all hold the same kinds of file, such as `ct` and `lesion`, are cases and not classes."""
    if len(by_class) < 2 or not all(re.search(r"\d", name) for name in by_class):
        return
    kinds, *others = (
        sorted(path[len(folder) :].lstrip(os.sep).replace(name, "{id}") for path in paths)
        for name, paths in by_class.items()
    )
    # Files that differ only in a number are the samples of a class.
    if all(other == kinds for other in others) and len({re.sub(r"\d+", "", kind) for kind in kinds}) > 1:
        patterns = [os.path.relpath(os.path.join(folder, kind), root).replace(os.sep, "/") for kind in kinds[:8]]
        raise DataError(
            "its subfolders all hold the same kinds of file, so they seem to be cases, and no name tells a label from "
            f"an image. Move any label's pattern to the key 'label' in paths={json.dumps({'image': patterns})}",
            root,
        )


def paired_samples(image_folder: str, label_folder: str) -> list[Sample]:
    """Matches whole names; failing that, nnU-Net's names; failing that, names without words such as `_mask`."""
    if image_folder == label_folder:
        if paired := samples_with_masks(image_folder, images_in(image_folder)):
            return paired
        raise DataError(f"no name in it tells a label from an image. {_ADVICE}", image_folder)
    images, labels = _by_name(image_folder), _by_name(label_folder)
    cases = {name: {0: path} for name, path in images.items()}
    if not images.keys() & labels.keys():
        if _has_channel_numbers(images) and any(name[:-5] in labels for name in images):
            cases = _channels_by_case(images)
        else:
            cases = {name: {0: path} for name, path in _without_role_words(images).items()}
            labels = _without_role_words(labels)
    return _whole_samples(cases, labels, image_folder)


def _numbered_over_all_splits(samples: list[Sample], subfolders: dict[str, str]) -> list[Sample]:
    """A class that one split lacks must not shift the numbers of the others."""
    if not samples or "class_name" not in samples[0]:
        return samples
    splits = [path for name, path in subfolders.items() if names_a_split(name)]
    names = {entry.name for split in splits for entry in visible_entries(split) if entry.is_dir()}
    numbers = {name: number for number, name in enumerate(sorted(names | {sample["class_name"] for sample in samples}))}
    return [sample | {"label": numbers[sample["class_name"]]} for sample in samples]


def _samples_in_image_folder(folder: str, root: str) -> list[Sample]:
    images = _by_name(folder)
    # Elsewhere than in nnU-Net's folders, scan_0000 and scan_0001 are two scans.
    if os.path.basename(folder) in ("imagesTr", "imagesTs") and _has_channel_numbers(images):
        return _whole_samples(_channels_by_case(images), None, folder)
    # The folder's name vouches for its files, unless only some of them are named as masks.
    all_alike = all(names_a_mask(os.path.basename(name)) for name in images)
    paired = None if all_alike else samples_with_masks(root, list(images.values()))
    return paired or [{"image": path} for path in images.values()]


def _whole_samples(cases: dict[str, dict[int, str]], labels: dict[str, str] | None, folder: str) -> list[Sample]:
    count = 1 + max(max(channels) for channels in cases.values())
    samples: list[Sample] = []
    faults = [
        DataError("no image matches this label", path) for name, path in (labels or {}).items() if name not in cases
    ]
    for name, channels in cases.items():
        paths = list(channels.values())
        if missing := [f"{name}_{channel:04}" for channel in range(count) if channel not in channels]:
            faults.append(DataError(f"this case lacks the channel {first_few(missing)}", paths[0]))
        elif labels is not None and name not in labels:
            faults.append(DataError("no label matches this image", paths[0]))
        else:
            samples.append({"image": paths if count > 1 else paths[0]} | ({"label": labels[name]} if labels else {}))
    return whole_or_raise(samples, faults, folder)


def _one_named(subfolders: dict[str, str], pattern: str, folder: str) -> str | None:
    names = [name for name in subfolders if re.fullmatch(pattern, name, re.IGNORECASE)]
    if len(names) > 1:
        raise DataError(f"either of {' and '.join(names)} could be meant. {_ADVICE}", folder)
    return subfolders[names[0]] if names else None


def _by_name(folder: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for path in images_in(folder):
        name = path[len(folder) : len(path) - len(image_suffix(path))].lstrip(os.sep)
        if named.setdefault(name, path) != path:
            raise DataError(f"it has the same name as {named[name]}, so either could be the sample", path)
    if not named:
        raise DataError("it holds no images", folder)
    return named


def _without_role_words(named: dict[str, str]) -> dict[str, str]:
    plain = {_ROLE_WORD.sub("", name): path for name, path in named.items()}
    return plain if len(plain) == len(named) else named


def _has_channel_numbers(images: dict[str, str]) -> bool:
    return all(map(_CHANNEL.fullmatch, images)) and any(name.endswith("_0000") for name in images)


def _channels_by_case(images: dict[str, str]) -> dict[str, dict[int, str]]:
    cases: dict[str, dict[int, str]] = defaultdict(dict)
    for name, path in images.items():
        cases[name[:-5]][int(name[-4:])] = path
    return cases
