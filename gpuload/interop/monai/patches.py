"""The order in which a loader gets the patches of MONAI's PatchDataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any

from monai.data import list_data_collate


class PatchStream:
    """Each worker batches the patches of every nth image, and the loader takes a batch from each worker in turn.

    `images` lists, for each of the loop's batches, the images that must be cut for it. Where a batch holds whole images
    it `is_aligned`, and their patches are that batch. Otherwise they come as items, and some wait for the next batch.
    """

    def __init__(self, images: int, per_image: int, loader: Any) -> None:
        size, workers = loader.batch_size, max(1, loader.num_workers)
        self.is_aligned = size % per_image == 0
        of_workers = []
        for worker in range(workers):
            own = range(worker, images, workers)
            total = len(own) * per_image
            bounds = ((start, min(start + size, total)) for start in range(0, total, size))
            full = [(start, end) for start, end in bounds if end - start == size or not loader.drop_last]
            of_workers.append(
                [(worker, end - start, own[-(-start // per_image) : -(-end // per_image)]) for start, end in full]
            )
        self._batches = [batch for batch in chain.from_iterable(zip_longest(*of_workers)) if batch is not None]
        self.images = tuple(images for _, _, images in self._batches if images)

    def regroup(self, passes: Callable[[], Iterator[Any]], _sizes: Iterable[int]) -> Iterator[Any]:
        return passes() if self.is_aligned else self._of_items(passes())

    def _of_items(self, source: Iterator[Any]) -> Iterator[Any]:
        waiting: dict[int, list[Any]] = {}
        for worker, size, images in self._batches:
            patches = waiting.get(worker, []) + (list(chain.from_iterable(next(source))) if images else [])
            waiting[worker] = patches[size:]
            yield list_data_collate(patches[:size])
