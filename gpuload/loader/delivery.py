"""The form in which the training loop gets its batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, groupby
from typing import Any

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.primitives.collate import batch_form, collate, collate_values, map_tensors, unequal_shapes
from gpuload.primitives.history import Provenance
from gpuload.primitives.items import Key, Known, Sample, packed, unpacked
from gpuload.primitives.output import Output, Written
from gpuload.primitives.program import Tensors
from gpuload.primitives.structs import Array
from gpuload.primitives.tags import moved, tag, tagged
from gpuload.primitives.volume import Setting

_NUMBERS = (int, float, bool, np.generic)


class Metadata:
    """Adds each image's affine and source to what is handed out, for `meta=True`."""

    def item(self, sample: Sample, crop: int = 0) -> Any:
        """`crop` counts the crops of one sample."""
        return tagged(sample)

    def batch(self, batch: Any, known: Mapping[Key, Sequence[Known]]) -> Any:
        form, values = unpacked(batch)
        for key, rows in known.items():
            if not rows[0].traits.tracked:
                continue
            tag(values[key], rows)
            if form is dict:
                origins = [row.meta.origin for row in rows]
                meta = batch.setdefault(f"{key}_meta_dict", {})
                meta["affine"], meta["filename_or_obj"] = values[key].affine, [origin.source for origin in origins]
        return batch


@dataclass(frozen=True)
class Delivery:
    """With no `collate_fn`, crops are flattened into one batch as `list_data_collate` does."""

    collate_fn: Callable[[Any], Any] | None = None
    metadata: Metadata | None = None
    output_device: torch.device | None = None
    pin_memory: bool = False

    def items(self, samples: Sequence[Sample]) -> list[Any]:
        """One for each sample that was asked for: its item, or the list of its crops."""
        dress = (self.metadata or Metadata()).item
        families = (list(family) for _, family in groupby(samples, lambda sample: sample.slot))
        return [list(map(dress, family, count())) if family[0].is_crop else dress(family[0]) for family in families]

    def sent(self, batch: Any) -> Any:
        place = self.output_device
        if place is not None:
            batch = map_tensors(batch, lambda tensor: moved(tensor, lambda t: t.to(place)))
        if self.pin_memory and torch.cuda.is_available():
            batch = map_tensors(
                batch, lambda tensor: tensor if tensor.is_cuda else moved(tensor, torch.Tensor.pin_memory)
            )
        return batch


def on_device(batch: Any, device: Device) -> Any:
    if not device.is_gpu:
        return batch
    if type(batch) is dict:
        return {key: value if _stays_on_host(key) else on_device(value, device) for key, value in batch.items()}
    return map_tensors(batch, lambda tensor: tensor if tensor.is_cuda else moved(tensor, device.upload))


def _stays_on_host(key: Key) -> bool:
    """A file's header is for code that reads it on the CPU."""
    return isinstance(key, str) and key.endswith(("_meta_dict", "_transforms"))


class KnownRows(Sequence[Known]):
    """What is known of the rows of one image in a batch. It costs nothing for each row until that is asked for."""

    def __init__(self, image: Written, rows: range) -> None:
        self._history, self._traits, self._rows = image.history, image.traits, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return Known(Provenance(self._history, self._rows[index]), self._traits)


def collate_samples(samples: Sequence[Sample], setting: Setting) -> Any:
    def name(row: int, key: Key) -> str:
        known = samples[row].known.get(key)
        return setting.describe(samples[row].sample) if known is None else known.meta.origin.source

    form, values = unpacked(collate([sample.item for sample in samples], name))
    sent = {key for key, known in samples[0].known.items() if known.traits.deliver not in (None, "numpy")}
    moved = on_device({key: value for key, value in values.items() if key not in sent}, setting.device)
    return packed(form, {**values, **moved})


class Collator:
    """Makes batches of an output whose images were written collated, and collates its other keys once for all."""

    def __init__(self, output: Output) -> None:
        self._form = batch_form(output.form)
        self._getters = [
            (key, _image(key, value, output.starts) if isinstance(value, Written) else _other(key, value, output))
            for key, value in output.values.items()
        ]

    @staticmethod
    def serves(output: Output) -> bool:
        lists = any(image.traits.is_listed for image in output.images.values())
        return not lists and not output.known

    def batch(self, tensors: Tensors, batch: int) -> Any:
        return packed(self._form, {key: get(tensors, batch) for key, get in self._getters})


def _image(key: Key, image: Written, starts: list[int]) -> Callable[[Tensors, int], Any]:
    buffer, place = image.buffer, None if image.traits.deliver == "numpy" else image.traits.deliver

    def get(tensors: Tensors, batch: int) -> Any:
        if not image.alike[batch]:
            rows = range(*starts[batch : batch + 2])
            raise unequal_shapes(key, [image.history.origin(row).source for row in rows], image.shapes.T[rows].tolist())
        return tensors[buffer] if place is None else tensors[buffer].to(place)

    return get


def _other(key: Key, values: Array, output: Output) -> Callable[[Tensors, int], Any]:
    starts, device = output.starts, output.program.device
    types, first = set(map(type, values)), values[0]
    if types == {str}:
        return lambda _, batch: values[starts[batch] : starts[batch + 1]].tolist()
    stacked = None
    if len(types) == 1 and isinstance(first, _NUMBERS) and np.asarray(first).dtype.kind in "biuf":
        stacked = np.array(values.tolist())
    elif types == {np.ndarray} and first.dtype.kind in "biuf" and first.size <= 64:
        alike = len({(value.shape, value.dtype) for value in values}) == 1
        stacked = np.array(values.tolist()) if alike else None
    if stacked is not None and stacked.dtype != object:
        # One upload serves all batches of a stream.
        uploaded = cache(lambda _stream: device.upload(torch.from_numpy(stacked)))
        return lambda _, batch: uploaded(id(device.stream()))[starts[batch] : starts[batch + 1]].clone()
    return lambda _, batch: on_device({key: collate_values(output.plain(values, batch))}, device)[key]
