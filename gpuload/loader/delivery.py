"""Collates finished samples, and hands them to the training loop on the right device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, groupby
from typing import Any

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.interop.batch_form import BatchForm
from gpuload.primitives.collate import CollateValues, batch_form, collate, collate_values, map_tensors, unequal_shapes
from gpuload.primitives.downloads import where_the_script_had_them
from gpuload.primitives.items import Key, Sample, packed, unpacked
from gpuload.primitives.output import Output, Written
from gpuload.primitives.program import Tensors
from gpuload.primitives.structs import Array
from gpuload.primitives.tags import moved
from gpuload.primitives.volume import Setting

_NUMBERS = (int, float, bool, np.generic)


@dataclass(frozen=True)
class Delivery:
    """With no `collate_fn`, crops are flattened into one batch as `list_data_collate` does. No `form` is plain tensors.

    With `keeps_devices`, `collate_fn` gets each value on the device where the original left it.
    """

    collate_fn: Callable[[Any], Any] | None = None
    form: BatchForm | None = None
    output_device: torch.device | None = None
    pin_memory: bool = False
    keeps_devices: bool = False

    def items(self, samples: Sequence[Sample]) -> list[Any]:
        """Returns one entry for each sample that was asked for: its item, or the list of its crops."""
        item_of = (self.form or BatchForm()).item
        samples = where_the_script_had_them(list(samples)) if self.keeps_devices else samples
        families = (list(family) for _, family in groupby(samples, lambda sample: sample.slot))
        return [list(map(item_of, family, count())) if family[0].is_crop else item_of(family[0]) for family in families]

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
    return map_tensors(batch, lambda tensor: tensor if tensor.is_cuda else moved(tensor, device.upload), _stays_on_host)


def _stays_on_host(key: Key) -> bool:
    """A file's header is for code that reads it on the CPU."""
    return isinstance(key, str) and key.endswith(("_meta_dict", "_transforms"))


def collate_samples(samples: Sequence[Sample], setting: Setting, of_values: CollateValues | None) -> Any:
    def name(row: int, key: Key) -> str:
        known = samples[row].known.get(key)
        return setting.describe(samples[row].sample) if known is None else known.meta.origin.source

    form, values = unpacked(collate([sample.item for sample in samples], name, of_values, samples[0].known))
    sent = {key for key, known in samples[0].known.items() if known.traits.deliver not in (None, "numpy")}
    moved = on_device({key: value for key, value in values.items() if key not in sent}, setting.device)
    return packed(form, {**values, **moved})


class Collator:
    """Makes batches of an output whose images were written collated, and collates its other keys once for all."""

    def __init__(self, output: Output, of_values: CollateValues | None) -> None:
        self._form = batch_form(output.form)
        self._getters = [
            (
                key,
                _image(key, value, output.starts)
                if isinstance(value, Written)
                else _other(key, value, output, of_values),
            )
            for key, value in output.values.items()
        ]

    @staticmethod
    def serves(output: Output) -> bool:
        lists = any(image.traits.is_listed for image in output.images.values())
        return not lists and not output.known

    def batch(self, tensors: Tensors, batch: int) -> Any:
        values = {key: get(tensors, batch) for key, get in self._getters}
        return values if self._form is dict else packed(self._form, values)


def _image(key: Key, image: Written, starts: list[int]) -> Callable[[Tensors, int], Any]:
    buffer, place = image.buffer, None if image.traits.deliver == "numpy" else image.traits.deliver

    def get(tensors: Tensors, batch: int) -> Any:
        if not image.alike[batch]:
            rows = range(*starts[batch : batch + 2])
            raise unequal_shapes(key, [image.history.origin(row).source for row in rows], image.shapes.T[rows].tolist())
        return tensors[buffer] if place is None else tensors[buffer].to(place)

    return get


def _other(key: Key, values: Array, output: Output, of_values: CollateValues | None) -> Callable[[Tensors, int], Any]:
    starts, device = output.starts, output.program.device
    if of_values is not None:
        return lambda _, batch: on_device({key: of_values(output.plain(values, batch))}, device)[key]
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
