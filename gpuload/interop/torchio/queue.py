"""TorchIO's Queue, with the patches on the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any, NamedTuple

import torch
import torchio as tio

from gpuload.backend import get_device
from gpuload.interop.batch_form import BatchForm
from gpuload.interop.torchio.batches import Collate, Rows, collated, on
from gpuload.interop.torchio.patches import CUT
from gpuload.interop.torchio.subjects import FIELDS, IMAGE_KEYS, fields_of, images_of
from gpuload.primitives.downloads import Download
from gpuload.primitives.items import Key, Known
from gpuload.primitives.structs import Array

# Patches wait in host memory if a full queue would take more than this share of the VRAM that is free.
_SHARE_OF_VRAM = 1 / 8


@dataclass(frozen=True)
class About:
    """All of a patch but its voxels. It stays on the host. Patches are shuffled by sorting them by `rank`."""

    fields: Mapping[str, Any]
    affines: Mapping[Any, Array]
    rank: float


class Patch(NamedTuple):
    voxels: Mapping[Any, torch.Tensor]
    about: About


# The patches of one subject.
Patches = list[Patch]


class PatchLists(BatchForm):
    """Turns the patches of a few subjects into a list for each subject, which a PatchQueue takes."""

    collate_values = staticmethod(Rows)

    def stands_in_for(self, collate_fn: Any) -> bool:
        return True

    def batch(self, batch: Any, known: Mapping[Key, Sequence[Known]]) -> list[Patches]:
        voxels = {name: batch[name].unbind() for name in known}
        subjects: list[Patches] = []
        left = 0
        for row, (fields, cut) in enumerate(zip(batch[FIELDS].values, batch[CUT].values, strict=True)):
            if not left:  # TorchIO's crop keeps only the usual keys of an image.
                images = {name: {k: v for k, v in fields[name].items() if k in IMAGE_KEYS} for name in known}
                left = cut.count
                subjects.append([])
            own = {**fields, **images, tio.LOCATION: torch.from_numpy(cut.location)}
            about = About(own, {name: rows[row].meta.affine for name, rows in known.items()}, cut.rank)
            subjects[-1].append(Patch({name: voxels[name][row] for name in known}, about))
            left -= 1
        return subjects


class PatchQueue:
    """Hands out patches in the order that `queue` would, and like it goes on in each epoch where the last one ended.

    `counts` has each subject's number of patches.
    """

    def __init__(self, queue: tio.Queue, counts: Sequence[int], collate: Collate) -> None:
        self._queue, self._counts, self._collate = queue, counts, collate
        self._pass: Iterator[list[Patches]] = iter(())
        self._subjects: deque[Patches] = deque()  # They have been cut, but not yet taken.
        self._taken = 0  # subjects of this pass
        self._left_over: Patches = []  # of a subject that did not fit
        self._ready: deque[Patch] = deque()
        self._place: torch.device | None = None
        self._waits_on_host = False
        self._filled: Any = None  # the event after the last fill

    def read(self, indices: list[int]) -> list[Patches]:
        """Cuts the patches of some subjects with TorchIO's own code."""
        queue = self._queue
        cut = (islice(queue.sampler(queue.subjects_dataset[index]), self._counts[index]) for index in indices)
        return [list(map(_as_patch, patches)) for patches in cut]

    def _stop_idle_workers(self) -> None:
        """A Queue starts its workers as it is made. They would hold their subjects, and the recipe of that time."""
        if self._queue.num_workers and not self._queue._num_sampled_subjects:
            self._queue._subjects_iterable = None  # It starts others if it is ever read.

    def _next_subject(self, start_pass: Callable[[], Iterator[Any]]) -> Patches:
        if not self._subjects:
            if (some := next(self._pass, None)) is None:
                self._stop_idle_workers()
                self._pass, self._taken = start_pass(), 0
                some = next(self._pass)
            self._subjects += self._parked(some)
        self._taken += 1
        return self._subjects.popleft()

    def _parked(self, subjects: list[Patches]) -> list[Patches]:
        if self._place is None:
            voxels = subjects[0][0].voxels.values()
            self._place = next(iter(voxels)).device
            if self._place.type != "cpu":
                memory, full = get_device(self._place).memory(), self._queue.max_length * sum(t.nbytes for t in voxels)
                self._waits_on_host = full > _SHARE_OF_VRAM * (memory.usable - memory.held)
        if not self._waits_on_host:
            return subjects
        download = Download()
        return [[p._replace(voxels={k: download(t) for k, t in p.voxels.items()}) for p in own] for own in subjects]

    def _fill(self, start_pass: Callable[[], Iterator[Any]]) -> None:
        """Takes subjects until the queue is full or the pass is over."""
        queue, patches, subjects = self._queue, self._left_over, self._queue.num_subjects
        while True:
            coming, room = self._next_subject(start_pass), max(queue.max_length - len(patches), 0)
            patches += coming[:room]
            if len(patches) >= queue.max_length or self._taken >= subjects:
                break
        self._left_over = coming[room:]
        self._ready += sorted(patches, key=lambda patch: patch.about.rank) if queue.shuffle_patches else patches

    def _batch(self, size: int, start_pass: Callable[[], Iterator[Any]]) -> Any:
        if self._place is not None:  # The loop may be on another stream by now.
            get_device(self._place).wait_event(self._filled)
        while len(self._ready) < size:
            self._fill(start_pass)
            self._filled = get_device(self._place).record_event()
        patches = [self._ready.popleft() for _ in range(size)]
        assert self._place is not None
        if not self._waits_on_host:
            get_device(self._place).record_stream(tensor for patch in patches for tensor in patch.voxels.values())
        rows = [(about.fields, {k: (voxels[k], about.affines[k]) for k in voxels}) for voxels, about in patches]
        return on(self._place, collated(self._collate, rows))

    def regroup(self, start_pass: Callable[[], Iterator[Any]], sizes: Iterable[int]) -> Iterator[Any]:
        return map(self._batch, sizes, repeat(start_pass))  # Unlike a generator, it can go on after an error.


def _as_patch(subject: tio.Subject) -> Patch:
    images = images_of(subject)
    about = About(fields_of(subject), {name: image.affine for name, image in images.items()}, torch.rand(()).item())
    return Patch({name: image.data for name, image in images.items()}, about)
