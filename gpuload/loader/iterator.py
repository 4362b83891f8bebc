"""One pass of a loader."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.interop.watch import ArgumentWatch
from gpuload.loader.fetcher import END, Cursor
from gpuload.loader.order import Pass
from gpuload.loader.pipeline import Pipeline
from gpuload.loader.schedule import SamplerSchedule, Schedule
from gpuload.primitives.steps import StepChanged


class _OriginalCursor(Cursor):
    """Has the dataset's own code make each batch, on the caller's thread. The cache stays for later passes."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule) -> None:
        self._pipeline, self._schedule = pipeline, schedule

    def batch(self, number: int) -> Any:
        span = self._schedule.span(number, 1)
        return self._pipeline.original_batch(span) if span.batches else END

    def close(self) -> None:
        """Nothing works ahead."""


class PassIterator(Iterator[Any]):
    """The pass begins when its first batch is asked for, since trainers probe a loader and set its epoch late.

    As with torch's iterator, the batch after one that raised can still be had. `batches`, with their `lookahead` and
    `base_seed`, take the place of the loader's samplers.
    """

    _cursor: Cursor | None = None
    _arguments: ArgumentWatch | None
    _follow_functions: Callable[[], bool] | None

    def __init__(
        self,
        pipeline: Pipeline,
        loader: Any,
        batches: Iterable[Any] | None = None,
        lookahead: int | None = None,
        base_seed: int | None = None,
    ) -> None:
        self._pipeline, self._loader, self._epochs = pipeline, loader, pipeline.epochs
        self._given = None if batches is None else (batches, lookahead)
        takes_order = pipeline.original.takes_order and batches is None
        self._base_seed = pipeline.order.base_seed(loader) if batches is None else base_seed
        self._opened = pipeline.order.open_sampler(loader) if takes_order else None
        self._run: Pass | None = None
        self._number = 0
        self._end: int | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def _begin(self) -> Pass:
        pipeline, loader = self._pipeline, self._loader
        self._needs_original = pipeline.prepare(loader)
        given = self._given or (None if pipeline.original.takes_order else ((), None))
        forks = pipeline.original.forks
        run = pipeline.order.begin(
            loader, self._base_seed, forks, pipeline.repeats_draws(), given, self._opened, pipeline.size
        )
        self._run, self._number, self._end, self._last = run, run.start + run.done, run.end, run.end
        if run.end is None and self._given is None:
            with suppress(TypeError):
                self._last = len(loader)
        self._counted, schedule = (run.stream.epoch, run.stream.repeat), run.schedule
        self._read_for = schedule.read_for if isinstance(schedule, SamplerSchedule) and schedule.needs_reading else None
        return run

    def _open(self) -> Cursor:
        run = self._run or self._begin()
        while True:
            try:
                return self._open_at(run)
            except StepChanged as change:
                self._settle(change)

    def _settle(self, change: StepChanged) -> None:
        """Lets a step see a sample that it could not take, on this thread, and drops all that was planned with it."""
        fetcher = self._pipeline.fetcher
        self.close()
        fetcher.close()
        change.settle()
        fetcher.follow_functions()

    def _open_at(self, run: Pass) -> Cursor:
        pipeline = self._pipeline
        fetcher = pipeline.fetcher
        if self._needs_original:
            self._cursor = _OriginalCursor(pipeline, run.schedule)
            self._arguments = self._follow_functions = None
            self._watches_files = self._is_fused = False
            return self._cursor
        loader = pipeline.torch_loader(self._loader) if fetcher.uses_torch_loader else self._loader
        # Only the first cursor of a resumed pass has batches to make up for.
        self._cursor = fetcher.open(
            run if self._number == run.start + run.done else run._replace(done=0), self._number, loader
        )
        self._arguments = None if pipeline.original.forks else pipeline.arguments
        self._watches_files, self._is_fused = fetcher.watches_files, fetcher.is_fused
        # Workers would keep the variables that they were started with, until the pass ends.
        sees_variables = fetcher.watches_functions and (pipeline.is_native or not pipeline.original.forks)
        self._follow_functions = fetcher.follow_functions if sees_variables else None
        if not fetcher.is_fused:  # torch's own iterator reads ahead.
            self._read_for = None
        return self._cursor

    def close(self) -> None:
        """Stops the threads that work ahead. The pass can still go on."""
        cursor, self._cursor = self._cursor, None
        if cursor is not None:
            cursor.close()

    __del__ = close

    def _finish(self) -> StopIteration:
        self.close()
        if self._end != -1:
            self._epochs.progress = None
        self._number = self._end = -1
        return StopIteration()

    def __next__(self) -> Any:
        if self._number == self._end:
            raise self._finish()
        cursor = self._cursor or self._open()
        number, run = self._number, self._run
        assert run is not None
        if number == self._end:
            raise self._finish()
        if self._read_for is not None and not self._read_for(number):
            self._pipeline.fetcher.close()
            cursor = self._reopen()
        try:
            if self._arguments is not None and self._arguments.may_have_changed() and self._pipeline.follow_arguments():
                cursor = self._reopen()
            if self._follow_functions is not None and self._follow_functions():
                cursor = self._reopen()
            while True:
                try:
                    if self._watches_files and cursor.has_stale_files(number):
                        cursor = self._reopen()
                    batch = cursor.batch(number)
                    break
                except StepChanged as change:
                    self._settle(change)
                    cursor = self._open()
        except BaseException as error:
            self._number = number + 1
            batch = self._after(error, number)
        if batch is END:
            raise self._finish()
        self._number = number = number + 1
        if self._given is None:  # Whoever gives the batches also knows how far they have come.
            self._epochs.progress = None if number == self._last else (*self._counted, number - run.start)
        return batch

    def _reopen(self) -> Cursor:
        self.close()
        return self._open()

    def _after(self, error: BaseException, number: int) -> Any:
        """Returns the batch as the original makes it, if `error` is only that gpuload refuses one of its samples."""
        pipeline, run = self._pipeline, self._run
        assert run is not None
        is_refusal = isinstance(error, DataError) and not isinstance(error, DamagedFileError)
        if is_refusal and self._is_fused and pipeline.may_use_original:
            return pipeline.refused_batch(run.schedule.span(number, 1), error)  # type: ignore[arg-type]
        if self._is_fused:
            self.close()
        if isinstance(error, StopIteration):
            raise RuntimeError("a step raised StopIteration") from error
        raise error


class Regrouped(Iterator[Any]):
    """The batches that a dataset makes out of its own passes. Like torch's iterator, it has its loader's length."""

    def __init__(self, batches: Iterator[Any], loader: Any) -> None:
        self._batches, self._loader = batches, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        return next(self._batches)
