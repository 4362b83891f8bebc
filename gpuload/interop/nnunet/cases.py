"""The cases of nnU-Net's preprocessed folder: which files each has, and the step that reads them."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import blosc2
import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2, nnUNetDatasetNumpy

from gpuload.core.errors import DataError
from gpuload.io.faults import faults_of
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.transforms.base import ArrayTransform
from gpuload.transforms.nnunet.sampling import CENTRES, GROUP_BOUNDS, IMAGE, LABEL

# The keys of an item, beside the image and the label.
CASE, PROPERTIES, PREVIOUS_STAGE = "case", "properties", "previous stage"
_FILE_KEYS = (IMAGE, LABEL, PROPERTIES, PREVIOUS_STAGE)


class NeverUnpacked(nnUNetDatasetNumpy):  # type: ignore[misc]
    """Keeps the trainer from unpacking each .npz beside itself, which serves only nnU-Net's workers."""

    @staticmethod
    def unpack_dataset(*arguments: Any, **named: Any) -> None:
        pass


def reads_stock_files(dataset: Any) -> bool:
    """Whether `dataset` reads its cases in one of nnU-Net's own two ways."""
    return type(dataset).load_case in (nnUNetDatasetBlosc2.load_case, nnUNetDatasetNumpy.load_case)


def case_files(dataset: Any, name: str) -> dict[str, str]:
    """The item for one case. Like nnU-Net, it prefers an unpacked .npy to the .npz that it came from."""

    def path(folder: str, ending: str = "") -> str:
        stem = os.path.join(folder, name)
        if isinstance(dataset, nnUNetDatasetBlosc2):
            return f"{stem}{ending}.b2nd"
        return f"{stem}{ending}.npy" if os.path.isfile(f"{stem}{ending}.npy") else f"{stem}.npz"

    folder, previous = dataset.source_folder, dataset.folder_with_segs_from_previous_stage
    item = {CASE: str(name), IMAGE: path(folder), LABEL: path(folder, "_seg")}
    item[PROPERTIES] = os.path.join(folder, f"{name}.pkl")
    return item if previous is None else item | {PREVIOUS_STAGE: path(previous)}


def _read_array(path: str, member: str, dtype: type) -> Array:
    """`member` names the array in an .npz."""
    with faults_of(path):
        if path.endswith(".b2nd"):
            return np.asarray(blosc2.open(path, mode="r", dparams={"nthreads": 1})[...], dtype)
        if path.endswith(".npy"):
            return np.asarray(np.load(path), dtype)
        with np.load(path) as archive:
            return np.asarray(archive[member], dtype)


def _require_grid(path: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise DataError(f"its shape is {found}, but the case's image needs {expected}", path)


class LoadCase(ArrayTransform):
    """Reads a case, with the voxels that nnU-Net's preprocessing listed as centres for patches.

    A cascade's earlier prediction becomes the label's second channel. `annotated_key` is nnU-Net's key for the list of
    annotated voxels, if the dataset has an ignore label.
    """

    annotated_key: tuple[int, ...] | None = None

    def paths(self, item: Any) -> list[Any]:
        return [item[key] for key in _FILE_KEYS if isinstance(item.get(key), str)]

    def preparation(self) -> Callable[[Any], Any]:
        return self._read

    def lower(self, trace: Trace) -> None:
        """All of its work is in `preparation`. The cache takes the arrays as they are."""

    def _read(self, item: Mapping[str, Any]) -> Mapping[str, Any]:
        if PROPERTIES not in item:  # read already
            return item
        image, label = _read_array(item[IMAGE], "data", np.float32), _read_array(item[LABEL], "seg", np.int16)
        if image.ndim != 4:
            raise DataError(f"its shape is {image.shape}, but a case has channels and three axes", item[IMAGE])
        _require_grid(item[LABEL], label.shape, (len(label), *image.shape[1:]))
        if PREVIOUS_STAGE in item:
            previous = _read_array(item[PREVIOUS_STAGE], "seg", np.int16)
            _require_grid(item[PREVIOUS_STAGE], previous.shape, image.shape[1:])
            label = np.concatenate([label, previous[None]])
        return {CASE: item[CASE], IMAGE: image, LABEL: label, **self._centres(item[PROPERTIES], image.shape[1:])}

    def _centres(self, path: str, shape: tuple[int, ...]) -> dict[str, Any]:
        with faults_of(path), open(path, "rb") as file:
            locations = dict(pickle.load(file)["class_locations"])
            annotated = [] if self.annotated_key is None else locations.pop(self.annotated_key)
            groups = [*filter(len, locations.values()), annotated]
            voxels = np.concatenate([np.reshape(group, (-1, 4)).astype(np.int64) for group in groups])
            flat = np.ravel_multi_index(tuple(voxels[:, 1:].T), shape)
        narrow = flat.astype(np.int32) if np.prod(shape) < 2**31 else flat
        return {CENTRES: narrow, GROUP_BOUNDS: tuple(np.cumsum([0, *map(len, groups)]).tolist())}
