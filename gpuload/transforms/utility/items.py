"""Copying, joining and dropping the entries of a dict. No voxel moves until the batch is written."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from gpuload.primitives import channels
from gpuload.primitives.items import Key, column, is_image
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, require, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm, Keys
from gpuload.transforms.utility.axes import own_axis


class Identity(ArrayTransform):
    """Changes nothing."""

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        pass

    def lower(self, trace: Trace) -> None:
        pass

    def written_keys(self) -> frozenset[Key]:
        return frozenset()


class Identityd(DictForm, form=Identity): ...


class RandIdentity(Identity):
    """Changes nothing, and ends caching: the steps after it run for every batch."""

    @property
    def is_cacheable(self) -> bool:
        return False


class _ChangesKeys(ArrayTransform):
    """Holds the arguments of a transform that has only a dict form."""

    @property
    def takes_mask(self) -> bool:
        return False


def _drop(trace: Trace, keys: Sequence[Key]) -> None:
    for key in keys:
        trace.values.pop(key, None)
        trace.known.pop(key, None)


class _Copy(_ChangesKeys):
    """Copies `keys` `times` times, to `names` (all first copies, then all second ones) or to key_0, key_1 and so on."""

    times: int = 1
    names: Keys = None

    def check(self) -> None:
        whole_numbers("times", self.times, least=1)


class CopyItemsd(DictForm, form=_Copy):
    may_repeat_keys = True

    def __init__(self, keys: Keys, *arguments: Any, **named: Any) -> None:
        super().__init__(keys, *arguments, **named)
        times, given = int(self.arguments["times"]), self.arguments["names"]
        names = [f"{key}_{turn}" for turn in range(times) for key in self.keys] if given is None else as_tuple(given)
        count = len(self.keys) * times
        require(len(set(names)) == len(names) == count, f"names needs {count} different entries, got {names!r}")
        self._copies = dict(zip(names, self.keys * times, strict=True))

    def written_keys(self) -> frozenset[Key]:
        return frozenset({*self.keys, *self._copies})

    def lower(self, trace: Trace) -> None:
        present = self.present(trace)
        for name, key in self._copies.items():
            if key not in present:
                continue
            if name in trace:
                raise trace.error(f"the sample already has this key, which was to take a copy of {key!r}", name)
            value = trace.values[key]
            trace[key] = trace[name] = value.cheap() if isinstance(value, Volume) else value
            if key in trace.known:
                trace.known[name] = trace.known[key]


class _Concat(_ChangesKeys):
    """Joins `keys` along the axis `dim`, as `name`."""

    name: str = ""
    dim: int = 0

    def check(self) -> None:
        require(self.name != "", "name must say which key takes the result")
        require(isinstance(self.dim, int), f"dim must be an axis, got {self.dim!r}")

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return (self.name,)


class ConcatItemsd(DictForm, form=_Concat):
    may_repeat_keys = True

    def lower(self, trace: Trace) -> None:
        present, name, dim = self.present(trace), self.arguments["name"], self.arguments["dim"]
        keys = [key for key in self.keys if key in present]
        if not keys:
            return
        if any(isinstance(value := trace.values[key], Volume) or is_image(value[0]) for key in keys):
            trace[name] = _joined([trace.raw(key) for key in keys], dim)
        else:
            columns: list[Any] = [trace.values[key] for key in keys]
            trace[name] = column(_joined_values(parts, dim) for parts in zip(*columns, strict=True))
        trace.known.pop(name, None)


def _joined_values(parts: Sequence[Any], dim: int) -> Any:
    if any(isinstance(part, torch.Tensor) for part in parts):
        return torch.cat([torch.as_tensor(part) for part in parts], dim)
    return np.concatenate(parts, dim)


def _joined(volumes: Sequence[Volume], dim: int) -> Volume:
    if len({volume.traits.layout for volume in volumes}) > 1:
        volumes = [channels.channel_first(volume) for volume in volumes]
    first = volumes[0]
    for other in volumes:
        shapes = first.full_shape(), other.full_shape()
        joins = len(shapes[0]) == len(shapes[1]) and -len(shapes[0]) <= dim < len(shapes[0])
        other.require(
            joins and np.delete(shapes[0] == shapes[1], dim, axis=0).all(axis=0),
            lambda row, shapes=shapes: (  # type: ignore[misc]
                f"its shape {shapes[1][:, row].tolist()} cannot be joined along dim={dim} to "
                f"{shapes[0][:, row].tolist()}, that of {first.key!r}"
            ),
        )
    # Only channels can be joined, so any other axis trades places with them for the while.
    order, axis = list(range(first.ndim + 1)), own_axis(first, dim)
    order[0], order[axis] = axis, 0
    joined = channels.concatenate([channels.rearranged(volume.but(layout="first"), order) for volume in volumes])
    return channels.rearranged(joined, order).changed().but(layout=first.traits.layout)


class _Select(_ChangesKeys):
    """Keeps only `keys`."""


class SelectItemsd(DictForm, form=_Select):
    def written_keys(self) -> None:
        return None

    def lower(self, trace: Trace) -> None:
        kept = {key: trace.values[key] for key in self.present(trace)}
        _drop(trace, [key for key in trace.visible_keys() if key not in kept])
        trace.values = kept | trace.values


class _Delete(_ChangesKeys):
    """Drops `keys`, if they are there. `sep` leads into nested dicts; with `use_re` the last part is a pattern."""

    sep: str = "."
    use_re: bool = False

    def matches(self, wanted: Key, key: Key) -> bool:
        return bool(re.search(str(wanted), str(key))) if self.use_re else key == wanted

    def pruned(self, values: Any, path: Sequence[Key]) -> Any:
        if not isinstance(values, Mapping):
            return values
        if len(path) == 1:
            return {key: value for key, value in values.items() if not self.matches(path[0], key)}
        return {key: self.pruned(value, path[1:]) if key == path[0] else value for key, value in values.items()}


class DeleteItemsd(DictForm, form=_Delete, per_key="use_re"):
    steps: dict[Key, _Delete]  # type: ignore[assignment]

    def __init__(self, keys: Keys, sep: str = ".", use_re: Sequence[bool] | bool = False) -> None:
        super().__init__(keys, sep, use_re)
        self._paths = {key: key.split(sep) if isinstance(key, str) else [key] for key in self.keys}
        for key, step in self.steps.items():
            step.matches(self._paths[key][-1], "")  # a bad pattern raises now

    def written_keys(self) -> frozenset[Key] | None:
        has_patterns = any(step.use_re for step in self.steps.values())
        return None if has_patterns else frozenset(path[0] for path in self._paths.values())

    def lower(self, trace: Trace) -> None:
        if trace.form is not dict:
            raise trace.error(f"{self.name} needs a dict, but the sample is not one")
        for key, step in self.steps.items():
            top, *inner = self._paths[key]
            if not inner:
                _drop(trace, [present for present in trace.visible_keys() if step.matches(top, present)])
            elif top in trace and not isinstance(dicts := trace.values[top], Volume):
                trace[top] = column(step.pruned(values, inner) for values in dicts)


# A missing key is never an error here, so MONAI has no allow_missing_keys for it.
DeleteItemsd.__signature__ = DeleteItemsd.__signature__.replace(
    parameters=[*DeleteItemsd.__signature__.parameters.values()][:-1]
)
