"""Turns cached samples into batches: planned for a block of batches at once where the recipe allows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuload.cache.entries import Entries, Structure, Tier
from gpuload.core.stages import stage
from gpuload.loader.delivery import Collator, Delivery, KnownRows, collate_samples, on_device
from gpuload.loader.schedule import Span
from gpuload.plan import Split
from gpuload.primitives.channels import Diverges
from gpuload.primitives.items import Key, Known, Sample, unpacked
from gpuload.primitives.output import Output, samples_of
from gpuload.primitives.program import NeedsReadBack, Program, Tensors
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.steps import Placed, Step, grouped, lower, lower_in_groups, run_samples, trace_samples
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Rows, Scope, Setting, Volume
from gpuload.transforms.own import OwnStep


class _RequireFinite(Step):
    """For what was loaded with NaN and was let through because a later step might remove them."""

    def lower(self, trace: Trace) -> None:
        for key, value in list(trace.values.items()):
            if isinstance(value, Volume):
                trace[key] = assert_finite(value)
            elif any(known and known.traits.may_have_nan for known in trace.known.get(key, ())):
                assert_finite(trace.raw(key))


_LAST = Placed((-2,), _RequireFinite())


class Tail:
    def __init__(self, split: Split, setting: Setting, delivery: Delivery, threads: int = 1) -> None:
        self.split, self.delivery, self._threads = split, delivery, threads
        has_meta = delivery.metadata is not None
        self.setting = replace(setting, keeps_geometry=has_meta or bool(split.rest), keeps_details=has_meta)
        # The head's rehearsal has compared the grids.
        self._ahead = replace(self.setting, guards_grids=False, keeps_details=False)
        self._first = split.planned if split.rest else [*split.planned, _LAST]
        self._reads_back: set[Structure] = set()

    def _trace(self, span: Span, entries: Entries, order: Array, program: Program) -> Trace:
        batch = np.repeat(np.arange(span.batches), np.diff(span.starts))
        rows = Rows(batch[order], order, order, span.samples[order], span.seeds[order], span.seeds[order])
        chosen = entries if len(order) == len(entries) else entries.take(order)
        return chosen.trace(Scope(self._ahead, program, rows))

    def can_plan(self, structure: Structure) -> bool:
        return structure not in self._reads_back

    def plan(self, span: Span, entries: Entries) -> Output | None:
        """The launches of all batches of `span`, or None if they can only be worked out as each one runs."""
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
        samples = samples_of(self._traces_now(span, entries))
        if steps := self.split.rest + self.split.closing:
            samples = run_samples(samples, [*steps, _LAST] if self._may_hold_nan(samples) else steps, self.setting)
        return self.delivery.items(samples)[0]

    def _may_hold_nan(self, samples: Sequence[Sample]) -> bool:
        loads = any(placed.step.preparation() for placed in self.split.rest)
        return loads or any(known.traits.may_have_nan for sample in samples for known in sample.known.values())

    def batch_now(self, span: Span, entries: Entries) -> Any:
        traces = self._traces_now(span, entries)
        return self.finish(samples_of(traces)) if self.split.rest else self._of_traces(traces)

    def batch(self, output: Output, collator: Collator | None, index: int) -> Any:
        tensors = output.run(index)
        if self.split.rest:
            return self.finish(output.samples(tensors, index))
        return self._of_output(output, collator, tensors, index)

    def collator(self, output: Output) -> Collator | None:
        return Collator(output) if self.delivery.collate_fn is None and Collator.serves(output) else None

    def finish(self, samples: list[Sample]) -> Any:
        """The batch of samples that have been through the planned steps."""
        if not (rest := self.split.rest):
            return self._of_samples(samples)
        if rest[-1].step.lowers or self._may_hold_nan(samples):
            return self._of_traces(trace_samples(samples, [*rest, _LAST], self.setting, self._threads))
        return self._of_samples(run_samples(samples, rest, self.setting, self._threads))

    def _of_traces(self, traces: list[Trace]) -> Any:
        if len(traces) > 1:
            return self._of_samples(samples_of(traces))
        output = Output(traces[0])
        return self._of_output(output, self.collator(output), output.run(), 0)

    def _of_output(self, output: Output, collator: Collator | None, tensors: Tensors, index: int) -> Any:
        if collator is None:
            return self._of_samples(output.samples(tensors, index))
        batch = collator.batch(tensors, index)
        if self.delivery.metadata is None and not self.split.closing:
            return self.delivery.sent(batch)
        rows = range(*output.starts[index : index + 2])
        known = {key: KnownRows(image, rows) for key, image in output.images.items()}
        return self._finish(batch, known, int(output.rows.sample[rows.start]))

    def _of_samples(self, samples: list[Sample]) -> Any:
        if not samples:
            raise ValueError("the recipe left no sample of this batch")
        if self.delivery.collate_fn is None:
            batch = collate_samples(samples, self.setting)
            shared = [key for key in samples[0].known if all(key in sample.known for sample in samples)]
            return self._finish(batch, {key: [s.known[key] for s in samples] for key in shared}, samples[0].sample)
        batch = self.delivery.collate_fn(self.delivery.items(samples))
        return self._finish(on_device(batch, self.setting.device), None, samples[0].sample)

    def _finish(self, batch: Any, known: Mapping[Key, Sequence[Known]] | None, sample: int) -> Any:
        for _, step, _ in self.split.closing:
            assert isinstance(step, OwnStep)
            batch = step.call_on_batch(batch, lambda: f"the batch with {self.setting.describe(sample)}")
        batch = self.delivery.sent(batch)
        if self.delivery.metadata is None or known is None:
            return batch
        values = unpacked(batch)[1]
        return self.delivery.metadata.batch(
            batch, {k: v for k, v in known.items() if hasattr(values.get(k), "is_cuda")}
        )


class Block:
    """The batches of a span, ready to launch. It expires when the cache moves what it points at."""

    def __init__(self, tail: Tail, span: Span, entries: Entries) -> None:
        output = tail.plan(span, entries)
        if output is None:
            span = span.part(0, 1)
            entries = entries.take(np.arange(len(span.samples)))
        self.tail, self.span, self.first, self.end = tail, span, span.tick, span.tick + span.batches
        self.work: tuple[Output, Collator | None] | Entries | None
        self.work = entries if output is None else (output, None if tail.split.rest else tail.collator(output))
        per_tier = entries.tiers == np.arange(Tier.NOWHERE)[:, None]
        counts = np.add.reduceat(per_tier, span.starts[:-1], axis=1, dtype=np.int64)
        self.hits: list[tuple[int, list[int]]] = [(tier, row.tolist()) for tier, row in enumerate(counts) if row.any()]

    def expire(self) -> None:
        self.work = None
