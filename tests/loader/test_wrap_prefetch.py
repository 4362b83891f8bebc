"""Loaders that `wrap` only prefetches keep their workers and options."""

import multiprocessing
import os

import monai.data as D
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gpuload
from gpuload.backend import get_device
from gpuload.loader.passthrough import can_pin
from tests.loader.foreign import Numbers, on_cpu
from tests.support import assert_identical
from tests.wrapping import form_of, ids_of


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.arange(4.0).view(1, 2, 2) + index, index) for index in range(5))


@pytest.mark.parametrize("make", [lambda *a, **k: gpuload.wrap(DataLoader(*a, **k)), gpuload.DataLoader])
def test_any_dataset_keeps_its_workers(make):
    torch.manual_seed(0)
    loader = make(Numbers(), batch_size=2, shuffle=True, num_workers=2, persistent_workers=True)
    epochs = [list(loader) for _ in range(2)]
    orders = [torch.cat([batch["id"] for batch in epoch]).tolist() for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(6))
    assert orders[0] != orders[1]
    readers = {int(reader) for epoch in epochs for batch in epoch for reader in batch["reader"]}
    assert len(readers) == 2
    assert os.getpid() not in readers
    assert (len(loader), loader.cache.stats().host_items) == (3, 0)
    loader.close()


def test_torchs_workers_start_in_the_given_context():
    started = []

    class Counting(multiprocessing.context.ForkContext):
        def Process(self, **named):
            started.append(super().Process(**named))
            return started[-1]

    loader = gpuload.DataLoader(Numbers(), num_workers=2, multiprocessing_context=Counting())
    assert {int(batch["reader"]) for batch in loader} == {process.pid for process in started}


def test_torchs_workers_may_deliver_out_of_order():
    release = multiprocessing.get_context("fork").Event()

    class Late(Numbers):
        def __getitem__(self, index):
            assert index or release.wait(600)
            return super().__getitem__(index)

    batches = iter(gpuload.DataLoader(Late(), num_workers=2, multiprocessing_context="fork", in_order=False))
    first = int(next(batches)["id"])
    release.set()
    assert (first, sorted(ids_of(batches))) == (1, [0, 2, 3, 4, 5])


def test_torchs_options_are_met_without_workers():
    options = {"multiprocessing_context": "spawn", "pin_memory_device": "cuda:0", "in_order": False}
    for dataset in (Numbers(), gpuload.Dataset([{"id": index} for index in range(6)])):
        assert ids_of(gpuload.DataLoader(dataset, 2, **options)) == list(range(6))


def test_only_batches_that_cannot_be_on_the_gpu_are_pinned():
    scans = TensorDataset(torch.ones(2))
    assert can_pin(DataLoader(scans, num_workers=1, multiprocessing_context="fork"))
    assert not can_pin(DataLoader(scans))
    assert not can_pin(DataLoader(scans, num_workers=1, multiprocessing_context="spawn"))
    assert not can_pin(D.ThreadDataLoader(scans, num_workers=1, use_thread_workers=True))


def test_a_dataset_on_the_device_is_prefetched(device):
    scans = TensorDataset(torch.arange(4, device=get_device(device).place))
    wrapped = gpuload.wrap(DataLoader(scans, batch_size=2), device=device)
    assert [batch[0].tolist() for batch in wrapped] == [[0, 1], [2, 3]]


def test_an_iterable_dataset(device):
    loader = DataLoader(Stream(), batch_size=2)
    assert_identical(list(on_cpu(loader, device=device)), list(loader))
    assert form_of(list(gpuload.DataLoader(Stream(), 2, device=device))) == form_of(list(loader))
    with pytest.raises(TypeError):
        len(gpuload.wrap(loader))
    for options in ({"cache": True}, {"shard": True}):
        with pytest.raises(ValueError, match="iterable|map-style"):  # noqa: RUF043
            gpuload.wrap(loader, **options)


def test_batches_before_an_error_arrive(device):
    dataset, seen = Numbers(), []
    dataset.broken = 4
    with pytest.raises(OSError, match="bad sector"):
        for batch in gpuload.wrap(DataLoader(dataset, batch_size=2, num_workers=1), device=device):
            seen += batch["id"].tolist()
    assert seen == [0, 1, 2, 3]


def test_a_loader_with_its_own_iteration_is_iterated_as_it_is():
    loader = D.ThreadDataLoader(TensorDataset(torch.arange(3)), repeats=2)
    assert [int(batch[0]) for batch in gpuload.wrap(loader)] == [0, 0, 1, 1, 2, 2]


def test_a_budget_that_cannot_be_used_is_pointed_out(caplog):
    gpuload.wrap(DataLoader(Numbers()), vram_budget="1GB")
    assert "cache=True" in caplog.text
