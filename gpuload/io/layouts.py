"""Lists of samples from the way folders are laid out: pairs, nnU-Net's channels, or a folder per class."""

from __future__ import annotations

import os
import re
from collections import defaultdict

from gpuload.core.errors import DataError
from gpuload.io.formats import format_of, image_suffix, is_dicom_file
from gpuload.io.paths import Sample, first_few, visible_entries

_IMAGE_WORD = "images?|imgs?|volumes?|scans?"
_LABEL_WORD = "labels?|lbls?|masks?|segmentations?|segs?|annotations?|gt"
_ROLE_WORD = re.compile(rf"^({_IMAGE_WORD}|{_LABEL_WORD})[-_. ]*|[-_. ]*({_IMAGE_WORD}|{_LABEL_WORD})$", re.IGNORECASE)
_LABEL_NAME = re.compile(rf"(^|[-_. ])({_LABEL_WORD})$", re.IGNORECASE)
_CHANNEL = re.compile(r".+_\d{4}")
_SECTION_ENDINGS = {"training": "(tr)?", "validation": "val?", "test": "ts"}
_SPLIT_NAMES = {
    "training": {"train", "training"},
    "validation": {"val", "valid", "validation"},
    "test": {"test", "testing"},
}


class IncompleteSamples(DataError):
    """Some files lack their label, their image or a channel. Keeps each fault, and the samples that are whole."""

    samples: list[Sample]
    faults: list[DataError]


def samples_in_folder(folder: str, section: str) -> list[Sample]:
    subfolders = {entry.name: entry.path for entry in visible_entries(folder) if entry.is_dir()}
    ending = _SECTION_ENDINGS.get(section, re.escape(section))
    images = _one_named(subfolders, f"({_IMAGE_WORD}){ending}", folder)
    labels = _one_named(subfolders, f"({_LABEL_WORD}){ending}", folder)
    if images and labels:
        return paired_samples(images, labels)
    if images:
        return _unlabelled_samples(images)
    if split := _one_named(subfolders, "|".join(_SPLIT_NAMES.get(section, [re.escape(section)])), folder):
        return _numbered_over_all_splits(samples_in_folder(split, "training"), subfolders)
    if section != "training":
        raise DataError(f"it has no subfolder for the section {section!r}", folder)

    found = _images_in(folder)
    by_class: dict[str, list[str]] = defaultdict(list)
    for path in found:
        top, _, rest = path[len(folder) :].lstrip(os.sep).partition(os.sep)
        by_class[top if rest else ""].append(path)
    loose = by_class.pop("", [])
    if not by_class:
        return [{"image": path} for path in loose]
    if len(loose) >= len(found) / 2:
        raise DataError(f"it holds both images and subfolders of images ({first_few(list(by_class))})", folder)
    if all(any(_LABEL_NAME.search(_stem(path)) for path in paths) for paths in by_class.values()):
        raise DataError(
            "its subfolders look like cases with their masks, not like classes. List them in a CSV with the "
            "columns image and label, or name the image and label folders",
            folder,
        )
    return [
        {"image": path, "label": label, "class_name": name}
        for label, (name, paths) in enumerate(by_class.items())
        for path in paths
    ]


def paired_samples(image_folder: str, label_folder: str) -> list[Sample]:
    """Matches whole names; failing that, nnU-Net's names; failing that, names without words such as `_mask`."""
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
    splits = [
        path for name, path in subfolders.items() if any(name.lower() in names for names in _SPLIT_NAMES.values())
    ]
    names = {entry.name for split in splits for entry in visible_entries(split) if entry.is_dir()}
    numbers = {name: number for number, name in enumerate(sorted(names | {sample["class_name"] for sample in samples}))}
    return [sample | {"label": numbers[sample["class_name"]]} for sample in samples]


def _unlabelled_samples(folder: str) -> list[Sample]:
    images = _by_name(folder)
    # Elsewhere than in nnU-Net's folders, scan_0000 and scan_0001 are two scans.
    if os.path.basename(folder) in ("imagesTr", "imagesTs") and _has_channel_numbers(images):
        return _whole_samples(_channels_by_case(images), None, folder)
    return [{"image": path} for path in images.values()]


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
    if faults:
        shown = [f"{os.path.basename(str(fault.source))} ({fault.cause})" for fault in faults]
        error = IncompleteSamples(f"{len(faults)} of the files cannot be matched by name: {first_few(shown)}", folder)
        error.samples, error.faults = samples, faults
        raise error
    return samples


def _one_named(subfolders: dict[str, str], pattern: str, folder: str) -> str | None:
    names = [name for name in subfolders if re.fullmatch(pattern, name, re.IGNORECASE)]
    if len(names) > 1:
        raise DataError(f"either of {' and '.join(names)} could be meant. Name the image and label folders", folder)
    return subfolders[names[0]] if names else None


def _images_in(folder: str) -> list[str]:
    """The images at any depth. A pair of files counts once, and so does a folder that holds one DICOM series."""
    entries = visible_entries(folder)
    names = {entry.name.lower() for entry in entries}
    found, slices = [], []
    for entry in entries:
        suffix = image_suffix(entry.name)
        if entry.is_dir():
            found += _images_in(entry.path)
        elif format_of(entry.name) == "dicom" or (not suffix and is_dicom_file(entry.path)):
            slices.append(entry.path)
        elif suffix and not (
            suffix[:4] == ".img" and {_stem(entry.name).lower() + end for end in (".hdr", ".hdr.gz")} & names
        ):
            found.append(entry.path)
    if slices:
        from gpuload.io.dicom_series import images_among

        images = images_among(slices, folder)
        if images == [folder]:  # other files beside a series are previews and the like
            found = [path for path in found if os.path.dirname(path) != folder or os.path.isdir(path)]
        found += images
    return found


def _stem(path: str) -> str:
    return path[: len(path) - len(image_suffix(path))].rpartition(os.sep)[2]


def _by_name(folder: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for path in _images_in(folder):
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
