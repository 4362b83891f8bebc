"""MetaTensors out, wherever MONAI would have given one, and back in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

import monai.transforms as M
import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta, list_data_collate

from gpuload.interop.batch_form import BatchForm, Finish, KnownRows
from gpuload.interop.monai.arguments import makes_list
from gpuload.interop.monai.batch_meta import OTHER_META, Headers, blank_meta, item_meta, rows_meta
from gpuload.interop.monai.deferred import DeferredList
from gpuload.interop.monai.operations import TAKEN_OVER, applied_operations, fused_keys, with_keys
from gpuload.interop.origins import originals_of
from gpuload.primitives.history import IDENTITY, Meta, Record, as_meta
from gpuload.primitives.items import Key, Known, Sample, is_image, packed, unpacked
from gpuload.primitives.output import Output
from gpuload.primitives.program import Position
from gpuload.primitives.steps import Placed
from gpuload.primitives.tags import tag
from gpuload.primitives.volume import Layout, Traits
from gpuload.transforms.own import OwnStep

_CONVERSIONS = (M.EnsureType, M.EnsureTyped, M.ToTensor, M.ToTensord)
# These leave a plain tensor plain. All others turn it into a MetaTensor.
_KEEP_THE_TYPE = (
    *(M.CastToType, M.CastToTyped, M.ClassesToIndicesd, M.ConcatItemsd, M.CopyItemsd, M.DeleteItemsd),
    *(M.FgBgToIndicesd, M.SelectItemsd, M.ToDevice, M.ToDeviced),
    *(M.RandIdentity, M.SplitDim, M.SplitDimd),
)
_MAKE_PLAIN = (M.FromMetaTensord, M.ToNumpy, M.ToNumpyd)
_END = (1 << 62,)


def _as_meta_tensor(tensor: torch.Tensor, meta: Any, operations: Any, is_batch: bool, ndim: int) -> torch.Tensor:
    """Skips MetaTensor's constructor, which takes longer than all the rest of a batch."""
    tracked: torch.Tensor = tensor.as_subclass(MetaTensor)
    vars(tracked).update(
        _meta=meta, _applied_operations=operations, _pending_operations=[], _is_batch=is_batch, _spatial_ndim=ndim
    )
    return tracked


class MetaTensors(BatchForm):
    """Their `applied_operations` are worked out when something first reads them."""

    collate_fn = staticmethod(list_data_collate)

    def __init__(self, steps: Sequence[Placed]) -> None:
        self._steps = list(steps)
        self._types: dict[tuple[Key, Position], bool | None] = {}
        cutting = (original for _, step, _ in steps for original in originals_of(step).values() if makes_list(original))
        self._crops = [getattr(original, "cropper", original) for original in cutting]
        self._headers: dict[Key, Headers] = {}
        self._loaders: dict[Key, Any] = {}

    def _before(self, position: Position) -> list[Placed]:
        return [placed for placed in self._steps if placed.position < position]

    def _loader_of(self, key: Key) -> Any:
        """Returns the LoadImage of the script's that read the image at `key`, if one did."""
        if key not in self._loaders:
            originals = (originals_of(step).get(held_as) for (_, step, _), held_as in with_keys(self._steps, key))
            loaders = (getattr(original, "_loader", original) for original in originals)
            self._loaders[key] = next((loader for loader in loaders if isinstance(loader, M.LoadImage)), None)
        return self._loaders[key]

    def _is_made_meta(self, key: Key, until: Position) -> bool | None:
        """What the last step that decides the type of `key` makes it. None leaves that to the value itself."""
        if (key, until) not in self._types:
            decided = None
            for (_, step, _), held_as in with_keys(self._before(until), key):
                original = originals_of(step).get(held_as)
                if (fused := fused_keys(step)) is not None:
                    decided = fused[held_as].is_tracked if held_as in fused else decided
                elif isinstance(step, OwnStep) and getattr(step, "key", None) in (None, held_as):
                    decided = None
                elif isinstance(original, _CONVERSIONS):
                    decided = bool(getattr(original, "converter", original).track_meta)
                elif isinstance(original, _MAKE_PLAIN):
                    decided = False
                elif original is not None and not isinstance(original, _KEEP_THE_TYPE):
                    decided = True
            self._types[key, until] = decided
        return self._types[key, until]

    def _is_meta(self, key: Key, known: Known | None, until: Position = _END) -> bool:
        decided = self._is_made_meta(key, until)
        if known is None:
            return bool(decided)
        if not known.traits.is_tensor:
            return False
        return known.traits.tracked and known.meta.origin.original_affine is not None if decided is None else decided

    @property
    def _crop_count(self) -> int | None:
        return int(getattr(self._crops[-1], "num_samples", 0)) or None if self._crops else None

    def _operations(self, key: Key, known: Known, until: Position = _END) -> list[Any]:
        return applied_operations(self._before(until), key, as_meta(known.meta))

    def item(self, sample: Sample, crop: int = 0, until: Position = _END) -> Any:
        """As it would be after the steps before `until`."""
        form, values = unpacked(sample.item)
        tracked = dict(values)
        for key, value in values.items() if get_track_meta() else ():
            known = sample.known.get(key)
            if type(value) is not torch.Tensor or not self._is_meta(key, known, until):
                continue
            if known is None:
                tracked[key] = MetaTensor(value)
            else:
                patch = crop % self._crop_count if sample.is_crop and self._crop_count else None
                meta = item_meta(known, patch, self._loader_of(key))
                operations = DeferredList(partial(self._operations, key, known, until))
                tracked[key] = _as_meta_tensor(value, meta, operations, False, known.traits.ndim)
        return packed(form, tracked)

    def _batch_operations(self, key: Key, rows: Sequence[Known]) -> list[Any]:
        return [DeferredList(partial(self._operations, key, known)) for known in rows]

    def batch(self, batch: Any, known: Mapping[Key, Sequence[Known]]) -> Any:
        form, values = unpacked(batch)
        tracked = dict(values)
        for key, value in values.items() if get_track_meta() else ():
            rows = known.get(key)
            first = None if rows is None else rows[0]
            if type(value) is not torch.Tensor or not self._is_meta(key, first):
                continue
            if rows is None or first is None:
                meta = blank_meta(len(value))
                tracked[key] = _as_meta_tensor(value, meta, [[] for _ in range(len(value))], True, 3)
            else:
                meta = rows_meta(rows, self._crop_count, self._loader_of(key))
                operations = DeferredList(partial(self._batch_operations, key, rows))
                tracked[key] = _as_meta_tensor(value, meta, operations, True, first.traits.ndim)
        return packed(form, tracked)

    def for_output(self, output: Output) -> Finish:
        """Works out the metadata of all batches at once, where only kernels have had a hand in them."""
        images, starts = output.images, output.starts
        if output.program.immediate or any(isinstance(step, OwnStep) and step.is_batched for _, step, _ in self._steps):
            return super().for_output(output)
        others = [key for key in output.values if key not in images and self._is_meta(key, None)]
        tracked = {key: image for key, image in images.items() if self._is_meta(key, KnownRows(image, range(1))[0])}
        cutters = {
            key: self._headers.setdefault(key, Headers(self._loader_of(key))).cutter(
                image, output.rows.sample, starts, self._crop_count
            )
            for key, image in tracked.items()
        }
        row_by_row, is_cut = super().for_output(output), [False] * len(starts)
        if others or None in cutters.values():
            return row_by_row

        def finish(batch: Any, number: int) -> Any:
            if is_cut[number]:  # An epoch is being replayed.
                return row_by_row(batch, number)
            is_cut[number], (first, end) = True, starts[number : number + 2]
            form, values = (dict, batch) if type(batch) is dict else unpacked(batch)
            for key, image in tracked.items() if get_track_meta() else ():
                operations = DeferredList(partial(self._batch_operations, key, KnownRows(image, range(first, end))))
                meta = cutters[key](first, end)  # type: ignore[misc]
                values[key] = _as_meta_tensor(values[key], meta, operations, True, image.traits.ndim)  # type: ignore[index]
            return packed(form, values)  # type: ignore[arg-type]

        return finish


def _storable(value: Any) -> Any:
    """Without MONAI's types, and without ids, which would mean nothing to a later run."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {_storable(name): "none" if name == "id" else _storable(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_storable, value))
    return value.as_tensor() if isinstance(value, MetaTensor) else value


def _as_4x4(affine: Any) -> Any:
    given = torch.as_tensor(affine, device="cpu").detach().double().numpy()
    ndim, full = min(len(given) - 1, 3), np.eye(4)
    full[:ndim, :ndim], full[:ndim, 3] = given[:ndim, :ndim], given[:ndim, -1]
    return full


def _layout(shape: tuple[int, ...], meta: Mapping[str, Any], earlier: Known | None) -> Layout:
    loaded = tuple(np.ravel(meta.get("spatial_shape", ())).tolist())
    if earlier is not None and earlier.traits.layout == "none" and len(shape) == earlier.traits.ndim:
        return "none"
    if shape == loaded or len(shape) == 1:
        return "none"
    return "last" if shape[:-1] == loaded and meta.get("original_channel_dim") in (-1, len(loaded)) else "first"


def _known_of(value: Any, earlier: Known | None, position: Position, to_store: bool, name: str) -> Known:
    """As in MONAI, what is no MetaTensor has lost its geometry."""
    is_meta = isinstance(value, MetaTensor)
    given: Mapping[str, Any] = value.meta if is_meta else {}
    layout = _layout(tuple(value.shape), given, earlier if is_meta else None)
    shape = tuple({"first": value.shape[1:], "last": value.shape[:-1], "none": value.shape}[layout])
    affine = _as_4x4(value.affine) if is_meta else IDENTITY
    original = _as_4x4(given.get("original_affine", affine)) if is_meta else None
    details = {
        TAKEN_OVER: list(value.applied_operations) if is_meta else [],
        OTHER_META: {key: entry for key, entry in given.items() if key != "affine"},
    }
    loaded = tuple(np.ravel(given.get("spatial_shape", shape)).tolist())
    moved = affine if original is None else np.linalg.pinv(original) @ affine
    record = Record(position, True, loaded, shape, moved, _storable(details) if to_store else details)
    source = str(given.get("filename_or_obj", name if earlier is None else earlier.meta.origin.source))
    place = str(value.device) if getattr(value, "is_cuda", False) else None
    may_have_nan = earlier is None or earlier.traits.may_have_nan  # so what was just loaded is checked for NaN
    dtype = value.dtype if isinstance(value, torch.Tensor) else torch.float32
    traits = Traits(dtype, 1, len(shape), layout, place, is_meta, may_have_nan and to_store)
    return Known(Meta(source, loaded, original, affine, (record,)), traits)


def from_meta_tensors(
    item: Any, earlier: Mapping[Key, Known], position: Position, to_store: bool, name: str = "the input"
) -> tuple[Any, dict[Key, Known]]:
    """The item with plain tensors for images, and what its MetaTensors knew after the step at `position`."""
    form, values = unpacked(item)
    images = {k: v for k, v in values.items() if is_image(v) and (isinstance(v, MetaTensor) or k in earlier)}
    known = {key: _known_of(value, earlier.get(key), position, to_store, name) for key, value in images.items()}
    plain = {key: value.as_tensor() for key, value in images.items() if isinstance(value, MetaTensor)}
    if to_store:
        plain |= {key: _storable(value) for key, value in values.items() if str(key).endswith("_meta_dict")}
    return packed(form, {**values, **plain}), known


def as_tagged(item: Any) -> Any:
    """An item that MONAI made, as the start of one of gpuload's recipes. It shares the item's memory."""
    item, known = from_meta_tensors(item, {}, (-1,), to_store=True)
    for key, of_image in known.items():
        tag(unpacked(item)[1][key], of_image)
    return item


def geometry_of(tensor: Any) -> Meta | list[Meta]:
    """Of a MetaTensor, or of each row of a batch of them."""
    rows = tensor.unbind() if tensor.is_batch else [tensor]
    metas = [as_meta(_known_of(row, None, (), False, "image").meta) for row in rows]
    return metas if tensor.is_batch else metas[0]
