"""The endless iterator that stands in for one of nnU-Net's loaders and its worker processes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from gpuload.backend import DeviceLike, get_device
from gpuload.cache.object_sizes import bytes_in
from gpuload.core.draws import derive
from gpuload.core.sizes import Size, format_size
from gpuload.datasets.dataset import CacheDataset, Folder
from gpuload.interop.nnunet.adapter import NNUNET
from gpuload.loader.loader import DataLoader
from gpuload.primitives.collate import map_tensors
from gpuload.transforms.direct import torch_seed

_BATCHES_AT_A_TIME = 256
# The batches that threads make ahead lie outside the budgets, so they may take only this share of the card.
_AHEAD_SHARE = 1 / 20


class _Cases:
    """A batch sampler that draws cases with replacement, without end."""

    # It depends on nothing that the training loop changes, so the loader may read it far ahead.
    is_inert = True

    def __init__(self, count: int, batch_size: int, chances: Sequence[float] | None, seed: int) -> None:
        self._count, self._batch_size, self._chances, self._seed = count, batch_size, chances, seed

    def __iter__(self) -> Iterator[list[int]]:
        generator = np.random.default_rng(self._seed)
        while True:
            yield from generator.choice(self._count, (_BATCHES_AT_A_TIME, self._batch_size), p=self._chances).tolist()


class Batches(MultiThreadedAugmenter):  # type: ignore[misc]
    """Gives the batches of an nnUNetDataLoader, made on `device`. The options are those of CacheDataset.

    It derives from nnU-Net's pool of workers only so that the trainer closes it when training ends, which frees the
    cache for the final validation. It starts no process.
    """

    def __init__(
        self,
        loader: Any,
        *,
        device: DeviceLike = None,
        vram_budget: Size | None = None,
        host_budget: Size | None = None,
        cache_dir: Folder | None = None,
        seed: int | None = None,
    ) -> None:
        contents = NNUNET.contents(loader._data, loader)
        cases, self._recipe = contents.data, NNUNET.translate(contents.recipes[None], contents.data)
        self._form = NNUNET.batch_form(self._recipe.placed(), True)
        self.generator = loader  # nnU-Net describes it in debug.json
        budgets: dict[str, Any] = {"vram_budget": vram_budget, "host_budget": host_budget}
        dataset = CacheDataset(cases, self._recipe, **budgets, cache_dir=cache_dir, device=device)
        self.cache, self.plan, self._device = dataset.cache, dataset.plan, get_device(device)

        # A step that runs on the CPU would hold up training, so then several threads each make every n-th batch.
        threads = get_allowed_n_proc_DA() if self.plan.fallbacks else 0
        seeds = derive(torch_seed() if seed is None else seed, np.arange(max(threads, 1))) >> np.uint64(1)
        self._loaders = [
            DataLoader(
                dataset,
                batch_sampler=_Cases(len(cases), loader.batch_size, loader.sampling_probabilities, own),
                seed=own,
            )
            for own in seeds.tolist()
        ]
        self._iterators = deque(map(iter, self._loaders))
        self._pool = ThreadPoolExecutor(threads, "gpuload-nnunet") if threads else None
        self._ahead: deque[Future[tuple[Any, Any]]] = deque()
        self.cache.fill()  # so that a damaged case is reported before training starts
        self._has_disk = cache_dir is not None
        first = self._made(self._iterators[0])[0] if threads else next(self._iterators[0])
        self._ahead_bytes = threads * bytes_in(first)

    def why_workers_are_better(self) -> str | None:
        """Why nnU-Net's own workers would be faster or safer than this, if it may start any."""
        if not get_allowed_n_proc_DA():
            return None
        stats, on_cpu = self.cache.stats(), "; ".join(self.plan.fallbacks)
        if (held := stats.vram_items + stats.host_items) < stats.samples and not self._has_disk:
            return (
                f"the budgets hold only {held} of {stats.samples} cases, and each other one would be decoded whole for "
                "each patch. Give a --cache-dir, or a larger --host-budget or --vram-budget"
            )
        if on_cpu and self.generator.patch_size_was_2d:
            return f"threads would take turns at Python's lock for each of a 2D batch's many patches ({on_cpu})"
        if self._device.is_gpu and self._ahead_bytes > _AHEAD_SHARE * self._device.memory().total:
            return (
                f"the batches that threads make ahead would take {format_size(self._ahead_bytes)} of VRAM, which a "
                f"lower nnUNet_n_proc_DA would lessen ({on_cpu})"
            )
        return None

    def _made(self, iterator: Iterator[Any]) -> tuple[Any, Any]:
        """A batch, and the event after which it is ready. Its copies to the CPU do not queue behind training."""
        with self._device.side_stream("fill"):
            return next(iterator), self._device.record_event()

    def __next__(self) -> dict[str, Any]:
        if not self._iterators:
            raise RuntimeError("these batches were closed")
        if self._pool is None:
            return self._form.batch(next(self._iterators[0]), {})
        if not self._ahead:
            self._ahead.extend(self._pool.submit(self._made, iterator) for iterator in self._iterators)
        batch, ready = self._ahead[0].result()
        self._ahead.popleft()
        self._ahead.append(self._pool.submit(self._made, self._iterators[0]))
        self._iterators.rotate(-1)
        self._device.wait_event(ready)
        map_tensors(batch, lambda tensor: self._device.record_stream([tensor]))
        return self._form.batch(batch, {})

    def close(self) -> None:
        """Stops the threads and frees the cache."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._ahead.clear()
        self._iterators.clear()
        for loader in self._loaders:
            loader.close()
        self.cache.clear()

    # nnU-Net's name for it.
    _finish = close

    def __del__(self) -> None:
        """The base class would stop processes here. What this one holds goes with it."""

    def __repr__(self) -> str:
        return f"gpuload.nnunet.Batches({self._recipe!r})"
