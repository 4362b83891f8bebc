"""The loader: torch's arguments, without its worker processes."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import torch

from gpuload.backend import DeviceLike, check_device
from gpuload.core.figures import PathLike
from gpuload.core.sizes import Budget, Size
from gpuload.datasets.dataset import Dataset, Folder
from gpuload.interop import monai as adapters
from gpuload.interop.monai.watch import Watch
from gpuload.loader.collate import list_data_collate
from gpuload.loader.delivery import Metadata
from gpuload.loader.order import EpochSampler, Order, below_subsets
from gpuload.loader.route import Route, Threads
from gpuload.loader.routing import Request, Wishes, route_for
from gpuload.loader.seeding import generators_seeded
from gpuload.loader.sharding import SameListCheck, Shard
from gpuload.tools.preview import draw_batches
from gpuload.transforms.arguments import is_number, require, whole_numbers
from gpuload.transforms.compose import Callables
from gpuload.transforms.direct import torch_seed


class DataLoader:
    """Yields batches on the device, ready on the caller's current stream. See docs/loader.md.

    The options from `vram_budget` on are for datasets that are not gpuload's, as in `wrap`.
    """

    # The torch loader that `wrap` was given.
    original: Any = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shard: Shard = False,
        meta: bool | Metadata | None = None,
        output_device: torch.device | str | None = None,
        vram_budget: Size | None = None,
        host_budget: Size | None = None,
        cache_dir: Folder | None = None,
        device: DeviceLike = None,
        cache: bool | None = None,
        transform: Callables = None,
    ) -> None:
        whole_numbers("batch_size", batch_size, least=1, optional=True)
        whole_numbers("num_workers", num_workers, least=0)
        whole_numbers("prefetch_factor", prefetch_factor, least=1, optional=True)
        whole_numbers("seed", seed, optional=True)
        require(is_number(timeout) and timeout >= 0, f"timeout must be seconds from 0 up, got {timeout!r}")
        _check_torch_options(multiprocessing_context, pin_memory_device, in_order)
        require(shard in (False, True, "exact"), f"shard must be False, True or 'exact', got {shard!r}")
        require(seed is None or generator is None, "give a seed or a generator, not both")
        require(sampler is None or not shuffle, "a sampler decides the order, so it does not go with shuffle")
        require(batch_size is not None or not drop_last, "drop_last needs a batch_size")
        if batch_sampler is not None:
            alone = batch_size == 1 and not shuffle and sampler is None and not drop_last
            require(alone, "a batch_sampler does not go with batch_size, shuffle, sampler or drop_last")
        is_given = sampler is not None or batch_sampler is not None
        require(not (shard and is_given), "shard chooses each rank's samples, so it does not go with a sampler")
        _check_dataset(dataset, is_ordered=bool(shuffle or shard or is_given))
        self.wishes = Wishes(vram_budget, host_budget, cache_dir, device, cache, transform, meta, output_device)
        _check_wishes(self.wishes)

        self.dataset, self.batch_size = dataset, None if batch_sampler is not None else batch_size
        self.num_workers, self.pin_memory, self.drop_last, self.timeout = num_workers, pin_memory, drop_last, timeout
        self.worker_init_fn, self.generator = worker_init_fn, generator
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self.multiprocessing_context, self.in_order = multiprocessing_context, in_order
        self.pin_memory_device = pin_memory_device
        self._collate_fn, self._is_batched = collate_fn, batch_size is not None
        self.collate_fn = collate_fn or list_data_collate

        base = below_subsets(dataset)
        drawn = base.next_seed if isinstance(base, Dataset) and generator is None else partial(torch_seed, generator)
        own = EpochSampler(dataset, bool(shuffle), shard, drawn)
        if seed is not None:
            own.seed = int(seed)
        self._order = Order(own, batch_size, drop_last, sampler, batch_sampler)
        self.sampler: Any = self._order.sampler
        self.batch_sampler: Any = self._order.batch_sampler
        self._needs_init = worker_init_fn is not None and isinstance(base, Dataset) and self.original is None
        self._same_list = SameListCheck(dataset) if shard else None
        self._route, self._watch = self._routed()

    def _torch_loader(self) -> Any:
        """What reads the dataset where gpuload cannot."""
        if self.original is not None:
            return self.original
        names = ["num_workers", "drop_last", "timeout", "worker_init_fn", "prefetch_factor", "persistent_workers"]
        options: dict[str, Any] = {name: getattr(self, name) for name in names} | {"collate_fn": self._collate_fn}
        options["batch_size"] = self._order.batch_size if self._is_batched else None
        if self.num_workers:
            options |= {"multiprocessing_context": self.multiprocessing_context, "in_order": self.in_order}
        else:
            options |= {"timeout": 0, "prefetch_factor": None, "persistent_workers": False}
        usual = adapters.loader_defaults(below_subsets(self.dataset), self._is_batched)
        return torch.utils.data.DataLoader(self.dataset, **options | {k: options[k] or v for k, v in usual.items()})

    def _request(self) -> Request:
        threads = Threads(self.num_workers, self.prefetch_factor or 2, self.timeout or None, self.persistent_workers)
        given = self._collate_fn, self._is_batched, self.pin_memory, threads, self.num_workers
        return Request(self.dataset, self.wishes, self._torch_loader, *given, sampler=self.sampler)

    def _routed(self) -> tuple[Route, Watch | None]:
        route, sources = route_for(self._request())
        return route, Watch(self.dataset, sources) if sources else None

    def _current_route(self) -> Route:
        """A dataset that was translated may have been given another list or recipe since."""
        if self._watch is not None and self._watch.has_changed():
            self._route.close()
            self._route, self._watch = self._routed()
        return self._route

    @property
    def cache(self) -> Any:
        return self._current_route().cache

    @property
    def plan(self) -> Any:
        return self._current_route().plan

    def preview(
        self, path: PathLike = "preview.png", *, count: int = 6, seed: int = 0, channel: int | None = None
    ) -> Path:
        """Saves a picture of `count` augmented patches. The loader's epoch, draws and cache stay as they are."""
        route = self._current_route()
        if (saved := route.preview(path, count, seed, channel)) is not None:
            return saved
        is_indexed = hasattr(self.dataset, "__len__")
        order = Order(EpochSampler(self.dataset, is_indexed, False, partial(int, seed)), self.batch_size, False)
        with generators_seeded(seed), closing(route.batches(order, 0, 0)) as batches:
            return draw_batches((made.pop() for made in batches), path, count, channel)

    def __len__(self) -> int:
        return self._route.length(self._order)

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the next pass. Otherwise the loader counts on by itself."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        return self._order.state()

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next pass goes on where the saved one stood."""
        self._order.load(state)

    def close(self) -> None:
        """Stops the threads and workers, and lets go of batches planned ahead. The cache stays."""
        self._route.close()

    def __iter__(self) -> Iterator[Any]:
        # A generator, so nothing happens until the first batch is asked for: trainers probe, and set the epoch late.
        order, route, length = self._order, self._start(), None
        with suppress(TypeError):
            length = route.length(order)
        epoch, done = order.begin()
        batches = route.batches(order, epoch, done)
        try:
            for made in batches:
                done += 1
                order.progress = None if done == length else (epoch, done)
                yield made.pop()
            order.progress = None
        finally:
            batches.close()

    def _start(self) -> Route:
        if self._needs_init and self.worker_init_fn is not None:
            self.worker_init_fn(0)
            self._needs_init = False
        if self._same_list is not None:
            self._same_list.run()
        route = self._current_route()
        route.prepare(self._order)
        return route


def _check_torch_options(context: Any, pinned_for: Any, in_order: Any) -> None:
    """Where no process starts, the first has nothing to decide. Batches in order suit either value of the last."""
    methods = multiprocessing.get_all_start_methods()
    is_known = context is None or isinstance(context, BaseContext) or context in methods
    require(is_known, f"multiprocessing_context must be a context or one of {methods}, got {context!r}")
    is_cuda = not pinned_for or str(pinned_for).partition(":")[0] == "cuda"
    require(is_cuda, f"gpuload pins memory for CUDA only, so pin_memory_device cannot be {pinned_for!r}")
    require(in_order in (True, False), f"in_order must be True or False, got {in_order!r}")


def _check_dataset(dataset: Any, is_ordered: bool) -> None:
    if isinstance(dataset, torch.utils.data.IterableDataset):
        require(not is_ordered, "an iterable dataset has its own order, so it takes no shuffle, sampler or shard")
    elif isinstance(dataset, str | bytes | dict) or not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    ):
        raise TypeError(f"dataset must have __getitem__ and __len__, or be iterable, got {type(dataset).__name__}")


def _check_wishes(wishes: Wishes) -> None:
    for name in wishes.given("vram_budget host_budget"):
        Budget.parse(getattr(wishes, name), name)
    check_device(wishes.device)
    check_device(wishes.output_device)
    require(wishes.cache in (None, True, False), f"cache must be True, False or None, got {wishes.cache!r}")
    is_sound = wishes.meta in (None, True, False) or isinstance(wishes.meta, Metadata)
    require(is_sound, f"meta must be True, False or None, got {wishes.meta!r}")
