"""Many samples of one structure, side by side, for steps to work on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuload.core.draws import Draws, derive
from gpuload.core.errors import DataError
from gpuload.primitives.channels import channel_first
from gpuload.primitives.importing import Awaited, imported
from gpuload.primitives.items import Form, Key, Known, Sample, column, is_image, unpacked
from gpuload.primitives.program import Program
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Rows, Scope, Setting, Volume


@dataclass(frozen=True)
class Hidden:
    """The key of something that the cache holds for a step, and that the user never sees."""

    position: tuple[int, ...]
    name: str


@dataclass
class Trace:
    """`values` are volumes, or columns: arrays with one Python object for each row.

    A column of arrays turns into a volume when a step first asks for it, with what `known` says of each.
    """

    scope: Scope
    form: Form
    values: dict[Key, Volume | Array]
    known: dict[Key, Array] = field(default_factory=dict)
    is_cropped: bool = False

    @classmethod
    def of(cls, samples: Sequence[Sample], order: Array, setting: Setting, program: Program) -> Trace:
        """The samples at `order`, which must have one form and the same keys."""
        items, slots, indices, keys, sample_seeds, known, is_crop = zip(*(samples[i] for i in order), strict=True)
        numbers = np.array(slots), np.array(indices), np.array(keys, np.uint64), np.array(sample_seeds, np.uint64)
        scope = Scope(setting, program, Rows(np.zeros(len(order), np.int64), order, *numbers))
        forms, rows = zip(*map(unpacked, items), strict=True)
        values: dict[Key, Any] = {key: column(row[key] for row in rows) for key in rows[0]}
        knowledge = {key: column(of_row.get(key) for of_row in known) for key in values} if any(known) else {}
        return cls(scope, forms[0], values, knowledge, any(is_crop))

    @property
    def draws(self) -> Draws:
        return self.scope.draws

    def error(self, cause: str, key: Key = None, row: int = 0) -> DataError:
        return DataError(cause, self.scope.setting.describe(int(self.scope.rows.sample[row])), key)

    def visible_keys(self) -> list[Key]:
        return [key for key in self.values if not isinstance(key, Hidden)]

    def image_keys(self) -> list[Key]:
        """What a transform in array form acts on: the first value, and any other image of a tuple."""
        values = self.values
        return [k for k in self.visible_keys() if not k or isinstance(v := values[k], Volume) or is_image(v[0])]

    def __contains__(self, key: Key) -> bool:
        return key in self.values

    def __setitem__(self, key: Key, value: Volume | Array) -> None:
        self.values[key] = replace(value, key=key) if isinstance(value, Volume) and value.key != key else value

    def require(self, key: Key) -> None:
        if key not in self.values:
            raise self.error(f"the sample has no such key, only {self.visible_keys()}", key)

    def raw(self, key: Key, names: Sequence[str] | None = None) -> Volume:
        """The image at `key`, wherever its channel axis is."""
        self.require(key)
        value = self.values[key]
        if isinstance(value, Volume):
            return value
        scope = self.scope
        known = self.known.pop(key, [None] * scope.count)
        if isinstance(value[0], Awaited):
            volume = self._in_every_row(key, value[0], known[0])
        else:
            names = names or [scope.setting.describe(sample) for sample in scope.rows.sample.tolist()]
            volume = imported(scope, key, value, list(known), names)
        self.values[key] = volume
        return volume

    def __getitem__(self, key: Key) -> Volume:
        """The image at `key`, with axis 0 as its channels."""
        self.values[key] = volume = channel_first(self.raw(key))
        return volume

    def _in_every_row(self, key: Key, array: Any, known: Known | None) -> Volume:
        scope = first = self.scope
        if scope.count > 1 or scope.setting.guards_values:
            unguarded = replace(scope.setting, guards_values=False)
            first = replace(scope, rows=scope.rows.take(np.zeros(1, int)), setting=unguarded)
        volume = imported(first, key, column([array]), [known], ["an argument"])
        return volume if first is scope else volume.take(np.zeros(scope.count, int), scope)

    def constant(self, array: Any) -> Volume:
        """An array from a step's arguments, in every row."""
        with self.scope.everywhere():
            return channel_first(self._in_every_row(None, array, None))

    def repeat(self, times: int) -> Array:
        """Makes `times` rows of each, which draw on their own from here on. Returns the old row of each."""
        old = self.scope
        parents = np.repeat(np.arange(old.count), times)
        rows = old.rows.take(parents)
        keys = derive(old.draws.bits("crops")[0][parents], np.tile(np.arange(times), old.count))
        self.scope = scope = replace(old, rows=rows._replace(seeds=keys))
        self.values = {
            k: v.take(parents, scope) if isinstance(v, Volume) else v[parents] for k, v in self.values.items()
        }
        self.known = {key: known[parents] for key, known in self.known.items()}
        self.is_cropped = True
        return parents
