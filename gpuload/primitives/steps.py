"""Runs a list of steps: those that lower to kernels together, and the others one sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpuload.core.errors import DataError
from gpuload.core.threads import shared_map
from gpuload.primitives.channels import Diverges
from gpuload.primitives.items import Key, Sample, detached, unpacked
from gpuload.primitives.output import samples_of
from gpuload.primitives.program import NeedsReadBack, Note, Position, Program
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Setting, Volume


class Step:
    """One entry of a recipe. Either it `lowers` to primitives, or it is `run` on finished samples."""

    # Why a function of the user's in this step could not become a kernel, once that has been tried.
    refusal: str | None = None
    # Whether it takes on the CPU the images that no step has sent to a device.
    wants_cpu = False

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def is_cacheable(self) -> bool:
        """Whether the same input always gives the same output."""
        return True

    @property
    def lowers(self) -> bool:
        return True

    @property
    def takes_mask(self) -> bool:
        """Whether it can be applied to only some rows of a trace. Not if it changes keys, channels or rows."""
        return True

    @property
    def fallback(self) -> str | None:
        """Why the user's own Python runs in this step, if any does."""
        return None

    @property
    def may_change(self) -> bool:
        """Whether it reads values that the user can change while a loader runs, such as a variable in a closure."""
        return False

    def state(self) -> object:
        """A cheap value that compares equal for as long as the step would do the same."""
        return None

    def written_keys(self) -> frozenset[Key] | None:
        """The keys that it may add, change or remove. None if that may be any."""
        return None

    def label_keys(self) -> frozenset[Key]:
        return frozenset()

    def may_remove_nan(self) -> bool:
        return not self.lowers

    def index_step(self, written: frozenset[Key] | None) -> Step | None:
        """Returns a step whose cached result spares this one a pass. The steps in between write the keys `written`."""
        return None

    def paths(self, item: Any) -> list[Any]:
        """The files of `item` that the step will open."""
        return []

    def preparation(self) -> Callable[[Any], Any] | None:
        """Returns the work, such as decoding, that is done on the CPU for each item before the step is lowered."""
        return None

    def lower(self, trace: Trace) -> None:
        raise NotImplementedError

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        raise NotImplementedError


class StepChanged(Exception):
    """A step has met a sample that it cannot lower as it stands.

    Whoever drives the recipe calls `settle` on the training loop's thread, cuts the recipe again, since the step may
    have stopped lowering or being cacheable, and tries again.
    """

    def __init__(self, settle: Callable[[], None]) -> None:
        super().__init__("a step must be looked at again before this sample can go through it")
        self.settle = settle


class Placed(NamedTuple):
    """`position` is the step's path through nested recipes. A `lazy` step merges its warp with the one before."""

    position: Position
    step: Step
    lazy: bool = False


@contextmanager
def blamed(step: Step, name: Callable[[], str]) -> Iterator[None]:
    """Lets an error pass as it is, with the sample's name added."""
    try:
        yield
    except (DataError, Diverges, NeedsReadBack, StepChanged):
        raise
    except Exception as error:
        where = f"in {step.name}, on {name()}"
        if type(error).__str__ is BaseException.__str__ and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} ({where})",)
        else:
            error.add_note(where)
        raise


def keys_written(steps: Iterable[Placed]) -> frozenset[Key] | None:
    each = [placed.step.written_keys() for placed in steps]
    return None if None in each else frozenset().union(*each)  # type: ignore[arg-type]


def label_keys_of(steps: Iterable[Placed]) -> frozenset[Key]:
    return frozenset[Key]().union(*(placed.step.label_keys() for placed in steps))


def segments(steps: Sequence[Placed]) -> list[list[Placed]]:
    """Groups neighbouring steps that can lower into one trace. A step that does not lower is a group by itself."""
    found: list[list[Placed]] = []
    for placed in steps:
        joins = bool(found) and placed.step.lowers and found[-1][0].step.lowers
        if joins and placed.step.preparation() is not None:  # it will be done before the whole segment
            earlier, own = keys_written(found[-1]), placed.step.written_keys()
            joins = earlier is not None and own is not None and not earlier & own
        if joins:
            found[-1].append(placed)
        else:
            found.append([placed])
    return found


def lower(trace: Trace, steps: Sequence[Placed]) -> Trace:
    def names() -> str:
        first, *others = dict.fromkeys(trace.scope.rows.sample.tolist())
        return trace.scope.setting.describe(first) + (f" or one of {len(others)} like it" if others else "")

    for position, step, lazy in steps:
        trace.scope.position, trace.scope.lazy = position, lazy
        with blamed(step, names):
            type(step).lower(step, trace)  # MONAI has an argument called `lower`
            for key, value in trace.values.items():
                if isinstance(value, Volume):
                    trace.values[key] = value.bounded()
    return trace


def grouped(members: Array, labels: Iterable[Hashable]) -> list[Array]:
    groups: dict[Hashable, list[int]] = {}
    for member, label in zip(members.tolist(), labels, strict=True):
        groups.setdefault(label, []).append(member)
    return [np.array(group) for group in groups.values()]


def lower_in_groups(start: Callable[[Array], Trace], members: Array, steps: Sequence[Placed]) -> list[Trace]:
    """Starts again with smaller groups wherever the rows turn out to need different kernels."""
    trace = start(members)
    try:
        return [lower(trace, steps)]
    except Diverges as divergence:
        label_of = dict(zip(trace.scope.rows.order.tolist(), divergence.groups, strict=True))
    groups = grouped(members, (label_of[member] for member in members.tolist()))
    if len(groups) == 1:
        raise trace.error("its crops differ in their number of channels")
    return [trace for group in groups for trace in lower_in_groups(start, group, steps)]


def _structure(sample: Sample) -> Hashable:
    form, values = unpacked(sample.item)
    return form, tuple(values)


def borrowed(samples: list[Sample], steps: Sequence[Placed]) -> list[Sample]:
    """Returns samples that `steps` cannot harm. Kernels never write into their input, but the user's steps might."""
    if not steps or steps[0].step.lowers:
        return samples
    return [sample._replace(item=detached(sample.item)) for sample in samples]


def trace_samples(
    samples: list[Sample], steps: Sequence[Placed], setting: Setting, threads: int = 1, notes: list[Note] | None = None
) -> list[Trace]:
    """Runs `steps` at once, up to the last launch. `threads` share the preparation of the samples."""
    parts = segments(steps)
    if not parts or not parts[-1][0].step.lowers:
        parts.append([])
    traces: list[Trace] = []
    for part in parts:
        samples, traces = samples_of(traces) if traces else samples, []
        if part and not part[0].step.lowers:
            samples = part[0].step.run(samples, part[0], setting)
            continue
        for prepare in filter(None, (placed.step.preparation() for placed in part)):
            items = shared_map(prepare, [sample.item for sample in samples], threads)
            samples = [Sample(item, *sample[1:]) for item, sample in zip(items, samples, strict=True)]

        def start(order: Array, samples: list[Sample] = samples) -> Trace:
            return Trace.of(samples, order, setting, Program(setting.device, immediate=True, notes=notes))

        for group in grouped(np.arange(len(samples)), map(_structure, samples)):
            traces += lower_in_groups(start, group, part)
    return traces


def run_samples(samples: list[Sample], steps: Sequence[Placed], setting: Setting, threads: int = 1) -> list[Sample]:
    if steps and not steps[-1].step.lowers:  # its results need no copy
        *earlier, last = steps
        ready = run_samples(samples, earlier, setting, threads) if earlier else samples
        return last.step.run(ready, last, setting)
    return samples_of(trace_samples(samples, steps, setting, threads))
