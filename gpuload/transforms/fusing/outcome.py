"""Applies a translation to a trace, so that each image comes out just as it does from the step in Python."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuload.primitives import channels
from gpuload.primitives.formulas import Evaluation
from gpuload.primitives.history import History, Meta, Record
from gpuload.primitives.items import Key, column
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Traits, Volume
from gpuload.transforms.fusing.translation import CHANNELS, Computed, Passed, Plain, Translation


@dataclass(frozen=True)
class Look:
    """How an image comes out: with the geometry of the one at `source`, or else with only the geometry `blank`."""

    traits: Traits
    source: Key
    keeps_geometry: bool
    blank: Meta = field(compare=False)


class Outcome(NamedTuple):
    """A translation, and the look of each image that it writes.

    In Python the step `shares_memory` between two keys, so that a later write into one would show in the other.
    """

    translation: Translation
    looks: tuple[tuple[Key, Look], ...]
    shares_memory: bool


@dataclass
class _Blank(History):
    """Rows that have lost their geometry, as a MetaTensor does on its way through NumPy."""

    previous: History
    blank: Meta
    shapes: Array

    def _affines(self) -> Array:
        return self.blank.affine[None].repeat(self.shapes.shape[1], axis=0)

    def origin(self, row: int) -> Meta:
        shape = tuple(self.shapes[:, row].tolist())
        return self.blank._replace(source=self.previous.origin(row).source, original_shape=shape)

    def records(self, row: int) -> tuple[Record, ...]:
        shape = tuple(self.shapes[:, row].tolist())
        return tuple(record._replace(input_shape=shape, output_shape=shape) for record in self.blank.records)


def _arranged(volume: Volume, axes: tuple[int | None, ...], look: Look) -> Volume:
    """`volume`, which has its channels first, with the axes of a function's result."""
    layout = look.traits.layout
    listed = [axes[-1], *axes[:-1]] if layout == "last" else list(axes)
    first = layout != "none"
    if len(listed) - first == volume.ndim and all(a in (i, None) for i, a in enumerate(listed[first:])):
        listed[first:] = range(volume.ndim)  # an axis of length 1 stays where it was
    own = [None if axis is None else 0 if axis == CHANNELS else axis + 1 for axis in listed]
    return channels.rearranged(volume, own, layout)


def _dressed(volume: Volume, look: Look, given: Mapping[Key, Volume]) -> Volume:
    history, shown = given[look.source].history, look.traits
    volume = volume.changed(history=history if look.keeps_geometry else _Blank(history, look.blank, volume.shape))
    return volume.but(layout=shown.layout, deliver=shown.deliver, tracked=shown.tracked, loaded_as=shown.loaded_as)


def apply(trace: Trace, outcome: Outcome, numbers: Array, given: list[Key]) -> None:
    """Replaces the values at the keys `given` by those of the outcome. `numbers` is (numbers, rows or 1)."""
    translation, looks, scope = outcome.translation, dict(outcome.looks), trace.scope
    reads = translation.reads()
    volumes = {key: value for key in given if isinstance(value := trace.values[key], Volume)}
    volumes = {key: volume.cheap() if reads[key] > 1 else volume for key, volume in volumes.items()}
    evaluation, before = Evaluation(volumes, numbers, translation.summaries), {**trace.values, **volumes}

    def result(key: Key, value: Passed | Plain | Computed) -> Volume | Array:
        if isinstance(value, Plain):
            return column([value.value] * scope.count)
        if isinstance(value, Passed):
            return _dressed(volumes[value.key], looks[key], volumes) if key in looks else before[value.key]
        volume = _arranged(evaluation.volume(value.formula), value.axes, looks[key])
        if scope.mask is not None:
            volume = volumes[key].becomes(volume.node, steps=volume.steps | volumes[key].steps)
        return _dressed(volume, looks[key], volumes)

    results = {key: result(key, value) for key, value in translation.values}
    others = {key: value for key, value in trace.values.items() if key not in given}
    # A function that was given the whole dict also decides the order of its keys.
    order = [*results, *others] if given == trace.visible_keys() else [*trace.values, *results]
    trace.values = {}
    for key in order:
        trace[key] = results[key] if key in results else others[key]
    trace.known = {key: known for key, known in trace.known.items() if key in others and key not in results}
