"""Turns cached samples into batches: planned for a block of batches at once where the recipe allows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuload.cache.entries import Entries, Structure
from gpuload.core.stages import stage
from gpuload.interop.batch_form import still_images
from gpuload.loader.delivery import Collator, Delivery, collate_samples, on_device
from gpuload.loader.schedule import Span
from gpuload.plan import Split
from gpuload.primitives.channels import Diverges
from gpuload.primitives.downloads import BatchesForCpu
from gpuload.primitives.items import Sample, unpacked
from gpuload.primitives.output import Output, samples_of
from gpuload.primitives.program import NeedsReadBack, Program
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.steps import Placed, Step, grouped, lower, lower_in_groups, run_samples, trace_samples
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Rows, Scope, Setting, Volume
from gpuload.transforms.own import OwnStep


class _RequireFinite(Step):
    """Checks what was loaded with NaN, and was let through because a later step might remove them."""

    def lower(self, trace: Trace) -> None:
        for key, value in list(trace.values.items()):
            if isinstance(value, Volume):
                trace[key] = assert_finite(value)
            elif any(known and known.traits.may_have_nan for known in trace.known.get(key, ())):
                assert_finite(trace.raw(key))


_LAST = Placed((-2,), _RequireFinite())


class Tail:
    """Runs the steps after the cache, and delivers their results."""

    def __init__(self, split: Split, setting: Setting, delivery: Delivery, threads: int = 1) -> None:
        self.split, self.delivery, self._threads = split, delivery, threads
        has_meta = delivery.form is not None
        self.setting = replace(setting, keeps_geometry=has_meta or bool(split.rest), keeps_details=has_meta)
        # The head's dry run has compared the grids.
        self._ahead = replace(self.setting, guards_grids=False, keeps_details=False)
        self._last = [_LAST] if setting.is_strict else []
        self._first = split.planned if split.rest else [*split.planned, *self._last]
        self._collate_values = None if delivery.form is None else delivery.form.collate_values
        self._reads_back: set[Structure] = set()

    def _trace(self, span: Span, entries: Entries, order: Array, program: Program) -> Trace:
        batch = np.repeat(np.arange(span.batches), np.diff(span.starts))
        rows = Rows(batch[order], order, order, span.samples[order], span.seeds[order], span.seeds[order])
        chosen = entries if len(order) == len(entries) else entries.take(order)
        return chosen.trace(Scope(self._ahead, program, rows))

    def can_plan(self, structure: Structure) -> bool:
        return structure not in self._reads_back

    def plan(self, span: Span, entries: Entries) -> Output | None:
        """Returns the launches of all batches of `span`, or None if they can only be worked out as each one runs."""
        structure = entries.structures[0]
        if not self.can_plan(structure) or (entries.structures != structure).any():
            return None
        program = Program(self.setting.device, span.batches, immediate=False)
        try:
            with stage("plan"):
                return Output(lower(self._trace(span, entries, np.arange(len(entries)), program), self._first))
        except (NeedsReadBack, Diverges):
            self._reads_back.add(structure)
            return None

    def _traces_now(self, span: Span, entries: Entries) -> list[Trace]:
        def start(order: Array) -> Trace:
            return self._trace(span, entries, order, Program(self.setting.device, immediate=True))

        groups = grouped(np.arange(len(entries)), entries.structures)
        return [trace for group in groups for trace in lower_in_groups(start, group, self._first)]

    def item(self, span: Span, entries: Entries) -> Any:
        """Returns the finished item of one cached sample."""
        return self.finish_item(samples_of(self._traces_now(span, entries)))

    def finish_item(self, samples: list[Sample]) -> Any:
        if steps := self.split.rest + self.split.closing:
            samples = run_samples(
                samples, [*steps, *self._last] if self._may_hold_nan(samples) else steps, self.setting
            )
        return self.delivery.items(samples)[0]

    def _may_hold_nan(self, samples: Sequence[Sample]) -> bool:
        loads = any(placed.step.preparation() for placed in self.split.rest)
        return loads or any(known.traits.may_have_nan for sample in samples for known in sample.known.values())

    def batch_now(self, span: Span, entries: Entries, _number: int = 0) -> Any:
        """Traces and launches one batch that could not be planned ahead."""
        traces = self._traces_now(span, entries)
        return self.finish(samples_of(traces)) if self.split.rest else self._of_traces(traces)

    def batches_of(self, output: Output) -> Callable[[int], Any]:
        """Returns the function that makes the nth batch of what `plan` gave."""
        if self.split.rest[0].step.wants_cpu if self.split.rest else self.delivery.keeps_devices:
            on_cpu = BatchesForCpu(output)
            return lambda number: self.finish(on_cpu(number))
        if self.split.rest:
            return lambda number: self.finish(output.samples(output.run(number), number))
        return self._collated(output)

    def finish(self, samples: list[Sample]) -> Any:
        """Returns the batch of samples that have been through the planned steps."""
        if not (rest := self.split.rest):
            return self._of_samples(samples)
        if rest[-1].step.lowers or (self._last and self._may_hold_nan(samples)):
            return self._of_traces(trace_samples(samples, [*rest, *self._last], self.setting, self._threads))
        return self._of_samples(run_samples(samples, rest, self.setting, self._threads))

    def _of_traces(self, traces: list[Trace]) -> Any:
        return self._of_samples(samples_of(traces)) if len(traces) > 1 else self._collated(Output(traces[0]))(0)

    def _collated(self, output: Output) -> Callable[[int], Any]:
        delivery, run = self.delivery, output.run
        if delivery.collate_fn is not None or not Collator.serves(output):
            return lambda number: self._of_samples(output.samples(run(number), number))
        collate, sent = Collator(output, self._collate_values).batch, delivery.sent
        finish = None if delivery.form is None else delivery.form.for_output(output)
        if not (self.split.closing or delivery.output_device or delivery.pin_memory):
            if finish is None:
                return lambda number: collate(run(number), number)
            return lambda number: finish(collate(run(number), number), number)

        def make(number: int) -> Any:
            batch = collate(run(number), number)
            if self.split.closing:
                batch = self._closed(batch, int(output.rows.sample[output.starts[number]]))
            return sent(batch) if finish is None else finish(sent(batch), number)

        return make

    def _of_samples(self, samples: list[Sample]) -> Any:
        if not samples:
            raise ValueError("the recipe left no sample of this batch")
        delivery, first = self.delivery, samples[0]
        if delivery.collate_fn is not None:
            batch = delivery.collate_fn(delivery.items(samples))
            if (
                delivery.collate_fn is list and not self.split.closing
            ):  # The parts of a ConcatDataset are collated together later.
                return batch
            return delivery.sent(self._closed(on_device(batch, self.setting.device), first.sample))
        batch = delivery.sent(self._closed(collate_samples(samples, self.setting, self._collate_values), first.sample))
        if delivery.form is None:
            return batch
        shared = [key for key in first.known if all(key in sample.known for sample in samples)]
        known = {key: [sample.known[key] for sample in samples] for key in shared}
        return delivery.form.batch(batch, still_images(known, unpacked(batch)[1]))

    def _closed(self, batch: Any, sample: int) -> Any:
        """Runs the steps at the very end that take the whole batch."""
        for _, step, _ in self.split.closing:
            assert isinstance(step, OwnStep)
            batch = step.call_on_batch(batch, lambda: f"the batch with {self.setting.describe(sample)}", self.setting)
        return batch
