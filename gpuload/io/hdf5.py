"""HDF5 through h5py. Its datasets are read as the arrays of an .npz are."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io.arrays import as_image, check_shape, chosen
from gpuload.io.extras import import_extra
from gpuload.io.limits import check_size
from gpuload.io.options import ReadOptions

h5py = import_extra("h5py", "HDF5 files", "h5py")


def decode(path: str, options: ReadOptions) -> StoredImage:
    os.stat(path)  # h5py's error for a missing file does not say which
    with h5py.File(path, "r", locking=False) as file:
        datasets = _datasets(file, options.npz_keys)
        shapes = {name: dataset.shape or () for name, dataset in datasets.items()}
        wanted = [datasets[name] for name in chosen(shapes, options.npz_keys)]
        check_shape(wanted[0].shape or ())
        check_size(sum(dataset.nbytes for dataset in wanted))
        for dataset in wanted:
            # A cache would not notice a change in those files, and HDF5 reads a missing one as zeros.
            if dataset.is_virtual or dataset.external or dataset.file != file:
                raise DataError(f"the voxels of {dataset.name} lie in another file. Name that file instead")
        return as_image([dataset[()] for dataset in wanted])


def files(path: str) -> list[str]:
    return [path]


def size_hint(path: str) -> int:
    with h5py.File(path, "r", locking=False) as file:
        return sum(dataset.nbytes for dataset in _datasets(file, None).values())


def _datasets(file: Any, names: Sequence[str] | None) -> dict[str, Any]:
    """Those named if all exist, and otherwise every one, at any depth."""
    found = {name: file.get(name) for name in names or ()}
    if not (found and all(isinstance(member, h5py.Dataset) for member in found.values())):
        found = {}
        file.visititems(found.__setitem__)
    return {name: member for name, member in found.items() if isinstance(member, h5py.Dataset)}
