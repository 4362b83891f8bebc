"""The plan as users see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from gpuload.plan.split import Split
from gpuload.primitives.program import Note
from gpuload.primitives.steps import Placed, segments

# A note that starts with this is a remark for the user, and no launch.
_REMARK = "!"
# Where it runs, what it does, and the names of its steps.
Line = tuple[str, str, str]


class DryRun(NamedTuple):
    """What one sample showed. If a step of the tail `reads_back` computed values, its notes end there."""

    on_gpu: bool
    device: str
    head: list[Note]
    cache: str
    tail: list[Note]
    reads_back: bool
    launches: int


class PassedThrough(NamedTuple):
    """Why a `dataset`, named by its class, runs as it is in its `workers`, and the user's steps that are the cause."""

    dataset: str
    workers: int
    reason: str
    advice: str = ""
    fallbacks: Sequence[str] = ()


class Plan:
    """Print it to see each stage: where it runs, what is fused, and where the cache sits. That decodes one sample.

    A loader that is `passed_through` has only its further steps in `split`. That of a ConcatDataset with several
    recipes has none, and a plan for each of its `parts`.
    """

    def __init__(
        self,
        split: Split,
        dry_run: Callable[[], DryRun] | None = None,
        passed_through: PassedThrough | None = None,
        parts: Sequence[Plan] = (),
    ) -> None:
        self._split, self._dry_run, self._passed_through, self._parts = split, dry_run, passed_through, parts

    @property
    def fallbacks(self) -> list[str]:
        """The steps that run the user's own Python, each as "name: reason"."""
        found = [fallback for part in self._parts for fallback in part.fallbacks]
        if (why := self._passed_through) is not None:
            found += why.fallbacks or [f"{why.dataset}: {why.reason}"]
        return found + [f"{step.name}: {step.fallback}" for _, step, _ in self._split.steps if step.fallback]

    @cached_property
    def _found(self) -> DryRun:
        assert self._dry_run is not None
        return self._dry_run()

    @property
    def launches(self) -> int | None:
        """Kernel launches for a batch from VRAM, at most. None if that depends on the values or on your own steps."""
        return None if self._dry_run is None or self._split.rest or self._found.reads_back else self._found.launches

    @property
    def remarks(self) -> list[str]:
        if (why := self._passed_through) is not None:
            return [f"nothing is cached, because {why.reason}", *[why.advice] * bool(why.advice)]
        if self._parts:
            return [remark for part in self._parts for remark in part.remarks]
        split, found = self._split, self._found
        notes = [note for note in found.head + found.tail if note.action.startswith(_REMARK)]
        remarks = [f"{self._names(note)}: {note.action[1:]}" for note in notes]
        if split.tail and split.tail[0].step.fallback and split.closing[:1] != split.tail[:1]:
            name = split.tail[0].step.name
            remarks.append(
                f"{name} ends caching. If it always gives the same result, wrap it in gpuload.deterministic."
            )
        return list(dict.fromkeys(remarks))

    def _names(self, note: Note) -> str:
        named = [step.name for at, step, _ in self._split.steps if any(p[: len(at)] == at for p in note.steps)]
        return " + ".join(named)

    @property
    def _where(self) -> str:
        return "gpu" if self._found.on_gpu else "cpu"

    def _kernel_lines(self, notes: Sequence[Note]) -> list[Line]:
        passes = [(note.action, self._names(note)) for note in notes if not note.action.startswith(_REMARK)]
        return [(self._where, f"{action} (fused)" if "+" in names else action, names) for action, names in passes]

    def _static_lines(self, steps: Sequence[Placed]) -> list[Line]:
        lines = []
        for part in segments(steps):
            names, first = " + ".join(placed.step.name for placed in part), part[0].step
            if first.lowers or not first.fallback:
                lines.append((self._where, "kernels, planned per batch", names))
            else:
                lines.append(("cpu", "python", f"{names} ({first.fallback})"))
        return lines

    def _head_lines(self) -> list[Line]:
        """In the order in which they run. The user's own steps leave no notes, so they are put in by position."""
        lines, notes = list[Line](), self._found.head
        for placed in self._split.head:
            if placed.step.preparation() is not None:
                lines.append(("cpu", "decode", placed.step.name))
            if not placed.step.lowers:
                done = max((i for i, n in enumerate(notes, 1) if n.steps and max(n.steps) < placed.position), default=0)
                lines += self._kernel_lines(notes[:done]) + self._static_lines([placed])
                notes = notes[done:]
        return lines + self._kernel_lines(notes)

    def _of_passed_through(self, why: PassedThrough) -> str:
        where = f"in {why.workers} worker{'s' * (why.workers > 1)}" if why.workers else "in this process"
        names = " + ".join(step.name for _, step, _ in self._split.steps)
        further = [f"  gpu  kernels, planned per batch  {names}"] if names else []
        lines = ["Plan: prefetch", f"  cpu  python  {why.dataset}, as it is, {where}", "  gpu  upload", *further]
        return "\n".join([*lines, *(f"note: {remark}" for remark in self.remarks)])

    def __str__(self) -> str:
        if self._passed_through is not None:
            return self._of_passed_through(self._passed_through)
        if self._parts:
            return "\n\n".join(f"Part {number} of the ConcatDataset: {part}" for number, part in enumerate(self._parts))
        split, found, head = self._split, self._found, self._head_lines()
        if found.reads_back:
            tail = [
                (where, "kernels, read back per batch", names) for where, _, names in self._static_lines(split.planned)
            ]
        else:
            tail = self._kernel_lines(found.tail)
        tail += self._static_lines(split.rest + split.closing)
        width = max((len(action) for _, action, _ in head + tail), default=0)
        launches = "" if self.launches is None else f", {self.launches} launch{'es' * (self.launches != 1)}"

        def table(lines: list[Line]) -> list[str]:
            texts = (f"  {where}  {action:{width}}  {names}".rstrip() for where, action, names in lines)
            runs = ((text, len(list(same))) for text, same in groupby(texts))
            return [text if count == 1 else f"{text}  x{count}" for text, count in runs]

        return "\n".join(
            [
                f"Plan on {found.device}" + ("" if found.on_gpu else " (the gpu stages run here as host kernels)"),
                "head, once for each sample",
                *table(head),
                f"cache: {found.cache}",
                f"tail, for each batch{launches}",
                *table(tail),
                *(f"note: {remark}" for remark in self.remarks),
            ]
        )

    __repr__ = __str__
