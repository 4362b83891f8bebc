"""The folders of the public datasets: fetched on request, and turned into lists of samples."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.io import public_sources
from gpuload.io.decathlon import load_decathlon_datalist, read_json
from gpuload.io.download import download, download_and_unpack
from gpuload.io.paths import Sample, visible_entries

_SECTIONS = ("training", "validation", "test")
_MEDMNIST_SPLITS = dict(zip(_SECTIONS, ("train", "val", "test"), strict=True))
_DECATHLON_PROPERTIES = (
    "name",
    "description",
    "reference",
    "licence",
    "tensorImageSize",
    "modality",
    "labels",
    "numTraining",
    "numTest",
)


def check_split(section: str, **fractions: float) -> None:
    """Refuse a wrong section or fraction, which is worth doing before a download of hours."""
    _check_choice("section", section, _SECTIONS)
    if not (all(fraction >= 0 for fraction in fractions.values()) and sum(fractions.values()) <= 1):
        given = ", ".join(f"{name}={fraction!r}" for name, fraction in fractions.items())
        raise ValueError(f"the held-out share must be between 0 and 1, got {given}")


def decathlon_folder(root: Path, task: str, fetch: bool, progress: bool) -> Path:
    """The task's folder. Without `fetch` it may be any folder in the Decathlon's format."""
    folder = root / task
    if fetch:
        _check_choice("task", task, public_sources.DECATHLON_MD5)
        url = public_sources.DECATHLON_URL.format(name=task)
        download_and_unpack(url, root / f"{task}.tar", public_sources.DECATHLON_MD5[task], folder, progress)
    return _present(folder)


def decathlon_properties(folder: Path) -> dict[str, Any]:
    """What `dataset.json` says about the task, apart from its lists of files."""
    path = folder / "dataset.json"
    description = read_json(str(path))
    if not isinstance(description, dict):
        raise DataError("must hold a JSON object with a 'training' list", path)
    return {key: description[key] for key in _DECATHLON_PROPERTIES if key in description}


def decathlon_section(folder: Path, section: str, seed: int, val_frac: float) -> tuple[list[Sample], NDArray[np.int64]]:
    """A section's samples, and their positions in the 'training' list (none for the unlabelled 'test' list)."""
    check_split(section, val_frac=val_frac)
    listed = load_decathlon_datalist(folder / "dataset.json", True, "test" if section == "test" else "training")
    if section == "test":
        return listed, np.empty(0, np.int64)
    validation, training = _shuffled_runs(len(listed), seed, val_frac)
    indices = training if section == "training" else validation
    return [listed[index] for index in indices], indices


def mednist_folder(root: Path, fetch: bool, progress: bool) -> Path:
    folder = root / "MedNIST"
    if fetch:
        archive = root / "MedNIST.tar.gz"
        download_and_unpack(public_sources.MEDNIST_URL, archive, public_sources.MEDNIST_MD5, folder, progress)
    return _present(folder)


def mednist_classes(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(str(folder)) if entry.is_dir()]


def mednist_section(folder: Path, section: str, seed: int, val_frac: float, test_frac: float) -> list[Sample]:
    """A section's samples. Files are sorted before the shuffle, so that every machine gets the same split."""
    check_split(section, val_frac=val_frac, test_frac=test_frac)
    listed = [
        {"image": entry.path, "label": label, "class_name": name}
        for label, name in enumerate(mednist_classes(folder))
        for entry in visible_entries(str(folder / name))
    ]
    if not listed:
        raise DataError("holds no class folders with pictures", folder)
    test, validation, training = _shuffled_runs(len(listed), seed, test_frac, val_frac)
    return [listed[index] for index in {"training": training, "validation": validation, "test": test}[section]]


def medmnist_file(root: Path, name: str, size: int, fetch: bool, progress: bool) -> Path:
    """The set's `.npz`. Without `fetch` it may be any file in MedMNIST's format."""
    stem = name.lower() if size == 28 else f"{name.lower()}_{size}"
    path = root / f"{stem}.npz"
    if fetch:
        published = public_sources.MEDMNIST_MD5
        _check_choice("name", name.lower(), [known for known in published if "_" not in known])
        _check_choice("size", size, (28, 64) if name.lower().endswith("3d") else (28, 64, 128, 224))
        download(public_sources.MEDMNIST_URL.format(name=stem), path, published[stem], progress)
    return _present(path)


def medmnist_section(path: Path, section: str) -> list[Sample]:
    """A section's samples: channel-first views of one array, each with its class, or its row of flags."""
    check_split(section)
    split = _MEDMNIST_SPLITS[section]
    images, labels = _npz_arrays(path, f"{split}_images", f"{split}_labels")
    if images.ndim not in (3, 4) or labels.ndim != 2 or len(images) != len(labels) or labels.dtype.kind not in "biu":
        raise DataError(
            f"{split!r} must hold N pictures or volumes and N rows of whole labels, "
            f"got shapes {images.shape} and {labels.shape} ({labels.dtype})",
            path,
        )
    is_colour = images.ndim == 4 and images.shape[-1] == 3
    images = np.moveaxis(images, -1, 1) if is_colour else images[:, None]
    labels = labels.astype(np.int64)
    targets = labels[:, 0].tolist() if labels.shape[1] == 1 else labels
    return [{"image": image, "label": target} for image, target in zip(images, targets, strict=True)]


def _npz_arrays(path: Path, *names: str) -> list[NDArray[Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return [arrays[name] for name in names]
    except KeyError as error:
        raise DataError(f"does not hold the arrays {' and '.join(names)}", path) from error
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"is damaged or cut off ({error}); download=True fetches a whole copy", path) from error


def _shuffled_runs(count: int, seed: int, *fractions: float) -> list[NDArray[np.int64]]:
    """One run of a shuffled range per fraction, then the rest. NumPy's legacy generator gives MONAI's order."""
    ends = np.cumsum([int(count * fraction) for fraction in fractions])
    return np.split(np.random.RandomState(seed).permutation(count), ends)


def _present(path: Path) -> Path:
    if not path.exists():
        raise DataError("does not exist; check root_dir, or pass download=True", path)
    return path


def _check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")
