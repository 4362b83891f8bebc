"""How much memory the Python values of a sample take, whatever their form."""

from __future__ import annotations

import gc
import pickle
import sys
import types
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from gpuload.cache.entries import Entries, Tier
from gpuload.primitives.items import unpacked
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Hidden

# These belong to the program, and lead on to all of it.
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType, type(None), bool)


def _bytes_outside_python(value: Any) -> int:
    """The pixels that a library keeps where `sys.getsizeof` does not see them."""
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(value, pillow.Image):
        each = 1 if value.mode in ("1", "L", "P") else 2 if value.mode.startswith("I;16") else 4
        return int(value.width * value.height * each)
    if type(value).__module__.partition(".")[0] in ("SimpleITK", "itk", "itkImagePython"):
        with suppress(Exception):  # only their images can be pickled, and only those are large
            return len(pickle.dumps(value))
    return 0


def measure(values: Iterable[Any], shared: dict[int, Any] | None = None) -> tuple[int, int, dict[int, Any]]:
    """Returns the bytes in VRAM and in RAM that `values` keep alive, and the objects that were met, by their ids.

    Objects in `shared` cost nothing, and neither does what they hold.
    """
    on_gpu = in_ram = 0
    met: dict[int, Any] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if id(value) in met or isinstance(value, _CODE):
            continue
        met[id(value)] = value
        if shared and id(value) in shared:
            continue
        if isinstance(value, torch.Tensor):
            # A view keeps all of its storage alive.
            waiting += [value.untyped_storage()] if value.layout == torch.strided else []
            waiting += vars(value).values()
            in_ram += sys.getsizeof(value) + (0 if value.layout == torch.strided else len(pickle.dumps(value)))
        elif isinstance(value, torch.UntypedStorage):
            on_gpu += value.nbytes() * value.is_cuda
            in_ram += value.nbytes() * (not value.is_cuda)
        elif isinstance(value, np.ndarray):
            in_ram += sys.getsizeof(value)  # with its data, unless it is a view
            is_known_base = isinstance(value.base, np.ndarray | torch.Tensor | bytes | bytearray)
            in_ram += 0 if is_known_base or value.base is None else value.nbytes
            waiting += [value.base] if is_known_base else []
            waiting += value.flat if value.dtype == object else ()
        else:
            in_ram += sys.getsizeof(value) + _bytes_outside_python(value)
            waiting += gc.get_referents(value)
    return on_gpu, in_ram, met


def bytes_in(item: Any) -> int:
    """About how much memory a sample takes. It is quick where the sample is made of arrays, names and numbers."""
    total = 0
    for value in unpacked(item)[1].values():
        if not isinstance(value, str | int | float):
            size = getattr(value, "nbytes", None)
            total += size if isinstance(size, int) else sum(measure([value])[:2])
    return total


class ValueSizes:
    """Measures the values that the cache holds beside its slabs. What the data list holds anyway costs nothing."""

    def __init__(self, data: Sequence[Any]) -> None:
        self._list = data if isinstance(data, list | tuple) else None
        # An object that the sample before held too, such as a table or the dataset itself, is counted only once.
        self._previous: tuple[int, dict[int, Any]] = -1, {}

    def __call__(self, entries: Entries) -> Array:
        """Returns the bytes of each sample of one slab, as (VRAM or host, samples)."""
        structure, sizes = entries.structures[0], np.zeros((2, len(entries)), np.int64)
        keys = zip(structure.keys, structure.traits, strict=True)
        columns = [i for i, (key, traits) in enumerate(keys) if traits is None and not isinstance(key, Hidden)]
        for row, sample in enumerate(entries.slabs[0].samples.tolist() if columns else ()):
            values = entries.values[row, columns].tolist()
            if self._list is not None and sample < len(self._list):
                listed = set(map(id, unpacked(self._list[sample])[1].values()))
                values = [value for value in values if id(value) not in listed]
            if values:
                before, shared = self._previous
                sizes[Tier.VRAM, row], sizes[Tier.HOST, row], met = measure(values, {} if before == sample else shared)
                self._previous = sample, met
        return sizes
