"""The `meta` dicts of batches of MetaTensors: real dicts, cut from columns that are made once for a block."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.utils import SpaceKeys

from gpuload.interop.monai.meta_dicts import follow_affine
from gpuload.interop.monai.operations import last_taken_over
from gpuload.interop.monai.readers import gives_2d_affine, gives_spacing
from gpuload.primitives.collate import collate_values
from gpuload.primitives.history import IDENTITY, Meta, Provenance, as_meta
from gpuload.primitives.items import Known
from gpuload.primitives.output import Written
from gpuload.primitives.structs import Array

# A record that was taken over from a MetaTensor holds the rest of its `meta` under this name.
OTHER_META = "meta"
_CHANNEL_DIMS = {"none": float("nan"), "last": -1, "first": 0}


def _as_3x3(affines: Any) -> Any:
    """Leaves out the third axis, of one affine or of many."""
    return affines[..., [0, 1, 3], :][..., [0, 1, 3]]


def _header(known: Known, loader: Any) -> dict[str, Any]:
    """Returns the entries that no step changes. They may be shared with the cache. `loader` is the script's, if any."""
    meta, traits = as_meta(known.meta), known.traits
    if (taken := last_taken_over(meta)) is not None:
        found: dict[str, Any] = dict(taken.details[OTHER_META])
    else:
        found = {
            "filename_or_obj": meta.source,
            "original_affine": IDENTITY if meta.original_affine is None else meta.original_affine,
            "spatial_shape": np.array(meta.original_shape),
            "original_channel_dim": _CHANNEL_DIMS[traits.layout if traits.loaded_as == "first" else traits.loaded_as],
            "pixdim": np.ones(8, np.float32),
        }
        if loader is not None and gives_spacing(loader, meta.source):
            found["spacing"] = np.linalg.norm(found["original_affine"][:3, : len(meta.original_shape)], axis=0)
        if loader is not None and len(meta.original_shape) == 2 and gives_2d_affine(loader, meta.source):
            found["original_affine"] = _as_3x3(found["original_affine"])
    return found | {"space": SpaceKeys(found.get("space", "RAS"))}


def _moved(header: dict[str, Any], known: Known, patch: int | None) -> dict[str, Any]:
    moved = follow_affine(header, known.meta.affine)
    if np.shape(header.get("original_affine", ())) == (3, 3) and known.traits.ndim <= 2:
        moved["affine"] = _as_3x3(moved["affine"])
    return moved | ({} if patch is None else {"patch_index": patch})


def item_meta(known: Known, patch: int | None, loader: Any) -> dict[str, Any]:
    return _moved(copy.deepcopy(_header(known, loader)), known, patch)


def rows_meta(rows: Sequence[Known], crops: int | None, loader: Any) -> dict[str, Any]:
    """Collates the `meta` of any rows. With `crops`, each sample gave that many."""
    metas = [_moved(_header(known, loader), known, crops and row % crops) for row, known in enumerate(rows)]
    shared = [name for name in metas[0] if all(name in meta for meta in metas)]
    return {name: collate_values([meta[name] for meta in metas]) for name in shared}


def blank_meta(count: int) -> dict[str, Any]:
    return {"affine": torch.from_numpy(np.tile(IDENTITY, (count, 1, 1))), "space": [SpaceKeys.RAS] * count}


class _Packed(NamedTuple):
    """The header of the image that came from `origin`: its numbers as a record of type `layout`, and its texts."""

    origin: Meta
    layout: np.dtype[Any] | None
    numbers: bytes
    texts: dict[str, str]


def _pack(known: Known, loader: Any) -> _Packed:
    """Gives no layout where the header holds anything but numbers and texts."""
    header = _header(known, loader)
    texts = {name: value for name, value in header.items() if isinstance(value, str)}
    rest = {name: value for name, value in header.items() if name not in texts}
    if not all(isinstance(value, np.ndarray | np.generic | torch.Tensor | int | float) for value in rest.values()):
        return _Packed(known.meta.origin, None, b"", {})
    arrays = {name: np.asarray(v.cpu() if isinstance(v, torch.Tensor) else v) for name, v in rest.items()}
    is_numeric = all(type(name) is str and array.dtype.kind in "biuf" for name, array in arrays.items())
    fields = [(name, array.dtype.newbyteorder("="), array.shape) for name, array in arrays.items() if is_numeric]
    numbers = b"".join(
        array.astype(kind).tobytes() for array, (_, kind, _) in zip(arrays.values(), fields, strict=False)
    )
    return _Packed(known.meta.origin, np.dtype(fields) if is_numeric else None, numbers, texts)


class Headers:
    """Remembers the header of one key for each sample, so that a block of batches needs no Python for each row."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._packed: dict[int, _Packed] = {}

    def _of(self, image: Written, sample: int, row: int) -> _Packed:
        found = self._packed.get(sample)
        if found is None or found.origin is not image.history.origin(row):
            found = self._packed[sample] = _pack(Known(Provenance(image.history, row), image.traits), self._loader)
        return found

    def cutter(
        self, image: Written, samples: Array, starts: list[int], crops: int | None
    ) -> Callable[[int, int], dict[str, Any]] | None:
        """Returns a function from a range of rows to their `meta`, or None if the rows' headers are unlike.

        It hands out the memory of those rows, so it must be asked for each only once.
        """
        distinct, rows, which = np.unique(samples, return_index=True, return_inverse=True)
        packed = [self._of(image, sample, row) for sample, row in zip(distinct.tolist(), rows.tolist(), strict=True)]
        layout, names = packed[0].layout, packed[0].texts.keys()
        if layout is None or any(one.layout != layout or one.texts.keys() != names for one in packed):
            return None
        records = np.ndarray(len(packed), layout, b"".join(one.numbers for one in packed))
        columns = {name: records[name].take(which, axis=0) for name in layout.names or ()}
        columns["affine"] = affines = image.history.affines.copy()
        if "pixdim" in columns and columns["pixdim"].shape[1:] == (8,):
            columns["pixdim"][:, 1:4] = np.sqrt(np.einsum("rij,rij->rj", affines[:, :3, :3], affines[:, :3, :3]))
        if "original_affine" in columns and columns["original_affine"].shape[1:] == (3, 3) and image.traits.ndim <= 2:
            columns["affine"] = np.ascontiguousarray(_as_3x3(affines))
        if crops:
            columns["patch_index"] = (np.arange(len(samples)) - np.repeat(starts[:-1], np.diff(starts))) % crops
        texts = {name: np.fromiter((one.texts[name] for one in packed), object)[which].tolist() for name in names}
        numbers, from_numpy = list(columns.items()), torch.from_numpy

        def cut(first: int, end: int) -> dict[str, Any]:
            meta: dict[str, Any] = {name: from_numpy(column[first:end]) for name, column in numbers}
            for name, listed in texts.items():
                meta[name] = listed[first:end]
            return meta

        return cut
