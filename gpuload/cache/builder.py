"""Builds samples from their source files: decodes them, runs the head, and checks that the tail will accept them."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpuload import io
from gpuload.cache.entries import Entries
from gpuload.cache.object_sizes import bytes_in
from gpuload.cache.slabs import CheckResults, write_slab
from gpuload.core.draws import derive
from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.memory import is_on_local_disk, ram
from gpuload.core.options import Options
from gpuload.core.own_code import inside_own_code
from gpuload.plan import Split
from gpuload.primitives.channels import Diverges
from gpuload.primitives.items import Sample
from gpuload.primitives.label_shapes import warn_of_label_shapes
from gpuload.primitives.program import NeedsReadBack, Note, Program
from gpuload.primitives.steps import (
    Placed,
    StepChanged,
    borrowed,
    keys_written,
    label_keys_of,
    lower,
    lower_in_groups,
    trace_samples,
)
from gpuload.primitives.structs import Array
from gpuload.primitives.tags import tags_in
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Rows, Scope, Setting

# Small samples go through the head together, until they come to this many bytes.
SLAB_BYTES, MOST_PER_SLAB = 8 << 20, 1024
# The decoded file, its upload, the head's result and the packed copy.
_COPIES = 4
# For `decodes_in_python`.
_MANY, _TINY_BYTES = 512, 1 << 15


def _value_bytes(entries: Entries) -> int:
    """The bytes of the first sample's values that are no images, which stand for those of the others."""
    values = zip(entries.values[0], entries.structures[0].traits, strict=True)
    return bytes_in([value for value, traits in values if traits is None])


def missing_files(data: Sequence[Any], samples: Array, split: Split) -> dict[int, list[str]]:
    if not split.loaders:
        return {}
    lacking = ((i, [path for path in split.paths(data[i]) if not os.path.exists(path)]) for i in samples.tolist())
    return {sample: paths for sample, paths in lacking if paths}


def missing_files_error(missing: dict[int, list[str]]) -> DataError:
    paths = [path for lacking in missing.values() for path in lacking]
    more = f", and {len(paths) - 5} more" if len(paths) > 5 else ""
    count = "1 file of the data list is" if len(paths) == 1 else f"{len(paths)} files of the data list are"
    relative = "" if all(map(os.path.isabs, paths[:5])) else f". Relative paths start at {os.getcwd()}"
    return DamagedFileError(f"{count} missing: {', '.join(paths[:5])}{more}{relative}")


class Builder:
    """Many threads may call a builder. It lets only as many work at once as a quarter of the free memory holds."""

    def __init__(self, data: Sequence[Any], split: Split, setting: Setting, options: Options) -> None:
        self.data, self.split = data, split
        self.setting = replace(setting, keeps_details=True)
        self.check_results = CheckResults(
            guarded=keys_written(split.steps),
            defers_nan_check=not options.is_strict or any(placed.step.may_remove_nan() for placed in split.tail),
            takes_arrays=bool(split.head or split.planned or not split.tail),
            as_float16=options.as_float16,
            indexed=label_keys_of(split.indexers),
        )
        self._preparations = [
            work for placed in split.loaders if placed in split.head and (work := placed.step.preparation())
        ]
        self._checked = np.zeros(len(data), bool)
        self._turns = threading.Condition()
        self._busy = 0
        self._largest = 0  # bytes of a sample, before or after the head
        self._growth: float | None = None  # the most that the head has enlarged samples
        self.working_bytes = 0

    def sample_bytes(self, sample: int) -> int:
        """Returns the most bytes that any sample has taken, or a guess from `sample` before one has been built."""
        if not self._largest:
            item = self.data[sample]
            self._largest = max(1, bytes_in(item) + sum(map(io.decoded_size_hint, self.split.paths(item))))
        return self._largest

    def _room(self) -> int:
        """The room is measured each time, since the model may have taken what was free at the start."""
        memory = self.setting.device.memory()
        return min(ram()[1], memory.usable - memory.held) // 4

    @contextmanager
    def turn(self, size: int) -> Iterator[None]:
        """Waits until there is memory for work on samples of `size` bytes. One thread may always work."""
        need = _COPIES * max(size, SLAB_BYTES)
        with self._turns:
            self._turns.wait_for(lambda: not self._busy or self._busy + need <= self._room() or inside_own_code())
            self._busy += need
            self.working_bytes = max(self.working_bytes, self._busy)
        try:
            yield
        finally:
            with self._turns:
                self._busy -= need
                self._turns.notify_all()

    def decodes_in_python(self, samples: Array) -> bool:
        """Whether files are so small and so quick to reach that threads would only contend for the interpreter."""
        if not self._preparations or len(samples) < _MANY or self.sample_bytes(int(samples[0])) > _TINY_BYTES:
            return False
        return all(map(is_on_local_disk, self.split.paths(self.data[int(samples[0])])))

    def decode(self, samples: Sequence[int]) -> tuple[list[Sample], int]:
        """Reads as many of `samples` as make one slab. Returns them and their bytes."""
        decoded: list[Sample] = []
        total, limit = 0, 0 if self._growth is None else SLAB_BYTES / self._growth
        for index in samples[:MOST_PER_SLAB]:
            item = self.data[index]
            known = {} if self._preparations else tags_in(item)
            for prepare in self._preparations:
                item = prepare(item)
            decoded.append(Sample(item, len(decoded), index, 0, 0, known))
            total += (size := bytes_in(item))
            self._largest = max(self._largest, size)
            if total >= limit:
                break
        return decoded, total

    def run(
        self, samples: list[Sample], size: int, with_index: bool = True, notes: list[Note] | None = None
    ) -> list[Entries]:
        """Runs the head, and returns a slab for each structure. Other streams may read them once this one is idle."""
        steps = [*self.split.head, Placed((-1,), self.check_results), *(self.split.indexers if with_index else ())]
        traces = trace_samples(borrowed(samples, steps), steps, self.setting, notes=notes)
        for trace in traces:
            if trace.is_cropped:
                raise trace.error("a step marked deterministic returned a list, and only one result can be cached")
        built = [write_slab(trace) for trace in traces]
        results = [np.diff(entries.slabs[0].bounds) + _value_bytes(entries) for entries in built]
        self._largest = max(self._largest, *(int(sizes.max()) for sizes in results))
        self._growth = max(self._growth or 1, sum(int(sizes.sum()) for sizes in results) / max(size, 1))
        return built

    def copied(self, entries: Entries, samples: Array, steps: Sequence[Placed] = ()) -> list[Entries]:
        """Runs `steps` on entries of one structure in any tier, and returns new plain slabs on the device."""

        def start(order: Array) -> Trace:
            return self.trace(entries.take(order), samples[order], order)

        return [write_slab(trace) for trace in lower_in_groups(start, np.arange(len(entries)), steps)]

    def trace(
        self, entries: Entries, samples: Array, order: Array, scope: tuple[Setting, Program] | None = None
    ) -> Trace:
        setting, program = scope or (self.setting, Program(self.setting.device, immediate=True))
        keys = derive(0, samples)
        return entries.trace(Scope(setting, program, Rows(np.zeros_like(order), order, order, samples, keys, keys)))

    def check(self, entries: Entries, samples: Array) -> None:
        """Dry-runs the tail, so that a sample which it cannot take is refused now, and not hours into training."""
        if not self._checked[samples].all():
            with suppress(NeedsReadBack, Diverges, StepChanged):
                trace = self.dry_run(entries, samples)
                if not self.split.rest:
                    warn_of_label_shapes(trace)
            self._checked[samples] = True

    def dry_run(self, entries: Entries, samples: Array, notes: list[Note] | None = None, meta: bool = False) -> Trace:
        setting = replace(self.setting, is_dry_run=True, keeps_details=False, keeps_geometry=meta)
        program = Program(setting.device, immediate=False, notes=notes)
        return lower(self.trace(entries, samples, np.arange(len(entries)), (setting, program)), self.split.planned)
