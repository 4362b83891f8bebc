"""A resumed run goes on with the batches that the first would have had."""

import json
from itertools import chain, islice

import monai.data as D
import monai.transforms as M
import pytest
import torch
from torch.utils import data as torch_data

import gpuload
from gpuload import transforms as T
from tests.support import assert_identical, volume

SAMPLES = [{"image": volume((1, 6, 6, 6), index), "id": index} for index in range(10)]


def of_monai(*more):
    return D.Dataset(SAMPLES, M.Compose([M.RandSpatialCropd("image", 4), *more]))


class Noisy(torch_data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"image": torch.rand(2), "id": index}


def wrapped(dataset, **options):
    return gpuload.wrap(D.DataLoader(dataset, batch_size=2, **options))


LOADERS = {
    "gpuload": lambda: gpuload.DataLoader(gpuload.CacheDataset(SAMPLES, T.RandSpatialCropd("image", 4)), 2, True),
    "wrapped": lambda: wrapped(of_monai(), shuffle=True),
    "fallback": lambda: wrapped(of_monai(M.RandImageFilterd("image", "mean", 3, 0.5)), shuffle=True),
    "weighted": lambda: wrapped(of_monai(), sampler=torch_data.WeightedRandomSampler(range(10), 10)),
    "distributed": lambda: wrapped(of_monai(), sampler=torch_data.DistributedSampler(range(10), 1, 0)),
    "parts": lambda: wrapped(of_monai()[:5] + of_monai(M.RandFlipd("image"))[5:], shuffle=True),
    "workers": lambda: wrapped(Noisy(), shuffle=True, num_workers=1),
}


def passes(loader, count):
    return chain.from_iterable(loader for _ in range(count))


@pytest.mark.parametrize("stop", [7, 10])
@pytest.mark.parametrize("kind", LOADERS)
def test_resuming(kind, stop):
    first = LOADERS[kind]()
    batches = passes(first, 3)
    assert len(list(islice(batches, stop))) == stop
    state = json.loads(json.dumps(first.state_dict()))
    second = LOADERS[kind]()
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert_identical(list(passes(second, 3 - stop // 5)), list(batches))


def test_resuming_a_loop_that_sets_its_samplers_epoch():
    def run(loader, epochs):
        for epoch in epochs:
            loader.sampler.set_epoch(epoch)
            yield from loader

    first, second = LOADERS["distributed"](), LOADERS["distributed"]()
    batches = run(first, range(3))
    list(islice(batches, 8))
    second.load_state_dict(first.state_dict())
    assert_identical(list(run(second, range(1, 3))), list(batches))


def test_another_state_is_refused():
    with pytest.raises(ValueError, match="state_dict"):
        LOADERS["gpuload"]().load_state_dict({"step": 3})
