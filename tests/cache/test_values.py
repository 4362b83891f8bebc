"""The budgets count every form of value that the cache holds, and not only images."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from PIL import Image

import gpuload
from gpuload.cache.object_sizes import measure

SIZE, SAMPLES = 1 << 18, 12


@dataclasses.dataclass(slots=True)
class Holder:
    inner: object


def itk_image():
    return pytest.importorskip("SimpleITK").GetImageFromArray(np.ones((64, 64, 64), np.uint8))


def subject():
    torchio = pytest.importorskip("torchio")
    return Holder(torchio.Subject(scan=torchio.ScalarImage(tensor=torch.ones(1, 64, 32, 32))))


FORMS = {
    "picture": lambda: Image.new("RGB", (256, 256)),
    "vector": lambda: np.ones(SIZE, np.uint8),
    "five axes": lambda: torch.ones(1, 1, 64, 32, 32),
    "nested": lambda: {"a": [({"b": np.ones((512, 512), np.uint8)},)]},
    "object": lambda: Holder(torch.ones(SIZE // 4)),
    "view of a larger array": lambda: Holder(np.ones(SIZE, np.uint8)[:3]),
    "view of a larger tensor": lambda: Holder(torch.ones(SIZE // 4)[:3]),
    "array of objects": lambda: np.array([bytes(SIZE), None], object),
    "text": lambda: "x" * SIZE,
    "SimpleITK": itk_image,
    "TorchIO": subject,
}


def cached(make, **options):
    step = gpuload.deterministic(lambda number: {"image": np.ones((1, 2, 2)), "value": make()})
    dataset = gpuload.CacheDataset(list(range(SAMPLES)), step, progress=False, num_workers=1, **options)
    dataset.cache.fill()
    return dataset.cache


@pytest.mark.parametrize("form", FORMS)
def test_a_budget_holds_as_many_as_fit(form):
    FORMS[form]()  # skips here, and not on a thread
    cache = cached(FORMS[form], host_budget=int(4.5 * SIZE), device="cpu")
    stats = cache.stats()
    assert stats.host_items == 4 and 4 * SIZE < stats.host_bytes <= stats.host_budget
    cache.set_budget(host=int(2.5 * SIZE))
    assert cache.stats().host_items == 2
    cache.set_budget(host=0)
    assert (cache.stats().host_items, cache.stats().host_bytes) == (0, 0)


def test_large_values_count_against_the_memory_that_they_lie_in(device):
    if device == "cpu":
        pytest.skip("both tiers are ordinary memory")
    cache = cached(FORMS["picture"], vram_budget="1GB", host_budget=int(4.5 * SIZE), device=device)
    assert cache.stats().vram_items == 4 and cache.stats().host_bytes > 4 * SIZE
    cache.set_budget(host=0)
    assert cache.stats().vram_items == 0
    assert cached(lambda: {"name": "x"}, vram_budget="1GB", host_budget=0, device=device).stats().vram_items == SAMPLES


def test_what_all_samples_share_is_counted_once():
    table = np.ones(SIZE, np.uint8)
    stats = cached(lambda: Holder(table), host_budget=2 * SIZE, device="cpu").stats()
    assert stats.host_items == SAMPLES and stats.host_bytes > SIZE


def test_values_of_the_data_list_cost_nothing_and_those_of_a_lazy_sequence_do():
    class Lazy(Sequence):
        def __len__(self):
            return SAMPLES

        def __getitem__(self, index):
            return {"image": np.ones((1, 2, 2)), "value": np.ones(SIZE, np.uint8)}

    for data, kept in (([Lazy()[0] for _ in range(SAMPLES)], SAMPLES), (Lazy(), 1)):
        dataset = gpuload.CacheDataset(data, progress=False, host_budget=int(1.5 * SIZE), device="cpu")
        dataset.cache.fill()
        assert dataset.cache.stats().host_items == kept


def test_a_cycle_or_a_function_does_not_lead_the_count_astray():
    cycle = [np, test_a_budget_holds_as_many_as_fit, Holder]
    cycle.append(cycle)
    assert measure([cycle])[1] < 1000
