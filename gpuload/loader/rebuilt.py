"""What a loader shows to code that builds another loader out of its attributes, as trainers do.

Lightning and Ignite call our constructor, which finds the pipeline on `collate_fn`. Accelerate and Ray build one of
torch's, which reads `dataset` and calls `collate_fn`.
"""

from __future__ import annotations

import logging
import mmap
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset

from gpuload.backend import get_device
from gpuload.interop.adapters import adapter_for, batch_form
from gpuload.loader.delivery import Delivery
from gpuload.loader.iterator import PassIterator
from gpuload.loader.passthrough import FurtherSteps
from gpuload.loader.pipeline import Pipeline
from gpuload.loader.subsets import below_subsets
from gpuload.transforms.direct import torch_seed

log = logging.getLogger("gpuload")


class Proxy:
    """Passes for `_target`, in its attributes and in `isinstance`."""

    _target: Any

    def __init__(self, target: Any, **own: Any) -> None:
        vars(self).update(own, _target=target)

    __class__ = property(lambda self: type(self._target))

    def __getattr__(self, name: str) -> Any:
        if name == "_target" or name in ("__getitems__", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._target == other)

    def __hash__(self) -> int:
        return hash(self._target)

    def __repr__(self) -> str:
        return repr(self._target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restored, (type(self), {name: value for name, value in vars(self).items() if name != "_tail"})


def _restored(kind: type[Proxy], attributes: dict[str, Any]) -> Proxy:
    proxy = object.__new__(kind)
    vars(proxy).update(attributes)
    return proxy


def unwrapped(value: Any) -> Any:
    return unwrapped(value._target) if issubclass(type(value), Proxy) else value


class _Request(Sequence[Any]):
    """Stands for the items of a batch until someone looks at them, which our collate function does not."""

    def __init__(self, dataset: Any, indices: Sequence[int], server: Server) -> None:
        self._dataset, self.indices, self.server = dataset, indices, server

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, row: Any) -> Any:
        return self._items[row]

    @cached_property
    def _items(self) -> list[Any]:
        return [self._dataset[index] for index in self.indices]


class Collate(Proxy):
    """The loader's `collate_fn`. gpuload itself never calls it, so a call comes from a rebuilt loader."""

    pipeline: Pipeline | None

    def __init__(self, function: Callable[[Any], Any], pipeline: Pipeline) -> None:
        # The flag lies in memory that forked workers share, so that only one of them speaks.
        told = mmap.mmap(-1, 1)
        super().__init__(function, pipeline=pipeline, _told=told, __doc__=function.__doc__)

    def __call__(self, items: Any) -> Any:
        if isinstance(items, _Request):
            return items.server.batch(items.indices)
        if self.pipeline is not None and self.pipeline.fetcher.is_fused and not self._told[0]:
            self._told[0] = 1
            log.warning("gpuload: this loader was rebuilt from a wrapped one, and is not fast. Wrap it again.")
        return self._target(items)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A spawned worker needs only the function."""
        return unwrapped, (self._target,)


def shared_pipeline(collate_fn: Any, dataset: Any, is_batched: bool) -> Pipeline | None:
    """Returns the pipeline of the gpuload loader that these arguments were taken from, if they were."""
    pipeline = collate_fn.pipeline if type(collate_fn) is Collate else None
    if pipeline is None or pipeline.dataset is not unwrapped(dataset) or pipeline.original.is_batched != is_batched:
        return None
    return pipeline


class _Transformed(Proxy):
    """A dataset whose items have been through `transform=`, on the CPU."""

    def _finished(self, item: Any) -> Any:
        if "_tail" not in vars(self):
            further = FurtherSteps(self._further)
            form = batch_form(self._meta, further.split.steps, adapter_for([below_subsets(self._target)]))
            vars(self)["_tail"] = further, further.tail(get_device("cpu"), Delivery(form=form))
        further, tail = self._tail
        return tail.finish_item(further.samples([item], [torch_seed()]))

    def __len__(self) -> int:
        return len(self._target)


class _TransformedItems(_Transformed):
    def __getitem__(self, index: Any) -> Any:
        return self._finished(self._target[index])


class _TransformedStream(_Transformed):
    def __iter__(self) -> Iterator[Any]:
        return map(self._finished, self._target)


def shown_dataset(pipeline: Pipeline) -> Any:
    """Returns the dataset itself, unless there are further steps for it to include."""
    dataset, options = pipeline.dataset, pipeline.options
    if options.transform is None:
        return dataset
    kind = _TransformedStream if isinstance(dataset, IterableDataset) else _TransformedItems
    return kind(dataset, _further=options.transform, _meta=options.meta)


class Server:
    """Makes the batches that a loader of torch's asks for, one at a time, since their order is not known ahead."""

    def __init__(self, pipeline: Pipeline, loader: Any) -> None:
        self._pipeline, self._loader = pipeline, loader
        self._asked: deque[Sequence[int]] = deque()
        self._pass: PassIterator | None = None

    def begin(self) -> None:
        base_seed = self._pipeline.order.drawn_base_seed(self._loader)
        self._asked.clear()
        self._pass = PassIterator(self._pipeline, self._loader, iter(self._asked.popleft, None), 0, base_seed)

    def batch(self, indices: Sequence[int]) -> Any:
        if self._pass is None:
            self.begin()
        assert self._pass is not None
        self._asked.append(indices)
        return next(self._pass)


class _ServedDataset(Proxy):
    def __len__(self) -> int:
        return len(self._target)

    def __getitem__(self, index: Any) -> Any:
        return self._target[index]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        return _Request(self._target, indices, self._server)


class _ServedSampler(Proxy):
    def __len__(self) -> int:
        return len(self._target)

    def __iter__(self) -> Iterator[Any]:
        self._server.begin()
        yield from self._target


def served_attributes(pipeline: Pipeline, loader: Any, batch_sampler: Any) -> dict[str, Any]:
    """Returns the attributes from which torch builds a loader that gets its batches from `pipeline`."""
    server = Server(pipeline, loader)
    return {
        "dataset": _ServedDataset(loader.dataset, _server=server),
        "batch_sampler": _ServedSampler(batch_sampler, _server=server),
        "num_workers": 0,
        "timeout": 0,
        "pin_memory": False,
        "persistent_workers": False,
        "prefetch_factor": None,
        "_DataLoader__multiprocessing_context": None,
    }
