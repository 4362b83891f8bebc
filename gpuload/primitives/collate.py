"""Finished samples into a batch, and back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from gpuload.core.errors import DataError
from gpuload.primitives.items import Key, packed, unpacked

CollateValues = Callable[[list[Any]], Any]


def unequal_shapes(key: Key, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> DataError:
    examples = dict(zip(map(tuple, shapes), names, strict=True))
    listed = ", ".join(f"{name} has {shape}" for shape, name in list(examples.items())[:5])
    return DataError(
        f"the images of one batch differ in shape: {listed}. Pad or crop them to one size (SpatialPadd, "
        "ResizeWithPadOrCropd), or use batch_size=1 or collate_fn=gpuload.pad_list_data_collate.",
        key=key,
    )


def collate(
    items: Sequence[Any],
    name: Callable[[int, Key], str] = lambda row, _: f"item {row}",
    of_values: CollateValues | None = None,
    images: Container[Key] = (),
) -> Any:
    """Collates as torch does, but a mismatch names the samples. `name` takes a row and a key.

    `of_values` takes the place of torch's way for the keys that are not `images`.
    """
    rows = [unpacked(item)[1] for item in items]
    for row, values in enumerate(rows):
        if values.keys() != rows[0].keys():
            cause = f"it has the keys {list(values)}, but {name(0, None)} in the same batch has {list(rows[0])}"
            raise DataError(cause, name(row, None))
    for key in rows[0]:
        shapes = [values[key].shape for values in rows if isinstance(values[key], np.ndarray | torch.Tensor)]
        if len(shapes) == len(rows) and len(set(shapes)) > 1:
            raise unequal_shapes(key, [name(row, key) for row in range(len(rows))], shapes)
    columns = {
        key: (of_values if of_values and key not in images else collate_values)([values[key] for values in rows])
        for key in rows[0]
    }
    return packed(batch_form(unpacked(items[0])[0]), columns)


def collate_values(values: list[Any]) -> Any:
    """Also takes what torch refuses and a data list often holds: paths, None, and arrays beside tensors."""
    if any(value is None or hasattr(value, "__fspath__") for value in values):
        return values
    if any(isinstance(value, torch.Tensor) for value in values):
        place = next(value.device for value in values if isinstance(value, torch.Tensor))
        values = [
            value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device=place) for value in values
        ]
    return default_collate(values)


def batch_form(form: type | None) -> type | None:
    return list if form is tuple else form


def decollate(batch: Any, count: int) -> list[Any]:
    if isinstance(batch, torch.Tensor | np.ndarray):
        return list(batch) if batch.ndim and len(batch) == count else [batch] * count
    form, values = unpacked(batch)
    if form is None:
        return [batch] * count
    if form is not dict and len(batch) == count and not any(isinstance(v, torch.Tensor | list | dict) for v in batch):
        return list(batch)
    columns = {key: decollate(value, count) for key, value in values.items()}
    return [packed(form, {key: rows[row] for key, rows in columns.items()}) for row in range(count)]


def map_tensors(batch: Any, function: Callable[[torch.Tensor], Any], skips: Callable[[Key], bool] | None = None) -> Any:
    """Returns `batch` with `function` applied to its tensors, but not below the keys that it `skips`.

    It looks into mappings, lists and tuples of any class, which keep their class, and never changes them in place.
    """
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if type(batch).__module__ == "torchio.data.batch":  # The batches of TorchIO 2 hold their tensors in attributes.
        twin = copy.copy(batch)
        vars(twin).update(map_tensors(vars(batch), function, skips))
        return twin
    if not isinstance(batch, list | tuple | MutableMapping):
        return batch
    values = unpacked(batch)[1]
    mapped = {
        key: value if skips and skips(key) else map_tensors(value, function, skips) for key, value in values.items()
    }
    if type(batch) is dict:
        return mapped
    if all(mapped[key] is value for key, value in values.items()):
        return batch
    if isinstance(batch, tuple):
        return packed(type(batch), mapped)
    changed: Any
    if isinstance(batch, dict) and hasattr(batch, "set_data"):  # TorchIO's Image copies only what is not yet a batch.
        changed = dict.__new__(type(batch))
        vars(changed).update(vars(batch))
    else:
        changed = copy.copy(batch)
    for key, value in mapped.items():
        changed[key] = value
    return changed


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(batch, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found
