"""Loaders that a trainer builds anew from a wrapped one."""

import json
import pickle
from itertools import chain

import monai.data as D
import monai.transforms as M
import pytest
import torch
from ignite.engine.deterministic import ReproducibleBatchSampler, update_dataloader
from torch.utils import data as torch_data

import gpuload
from gpuload import transforms as T
from tests.launching import run_script
from tests.wrapping import assert_alike, ids_of


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    run_script("tests/loader/trainers_script.py", folder, ranks=2, ACCELERATE_USE_CPU="1")
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_each_rank_reads_what_it_read_without_wrap_and_from_the_kernels(ranks):
    for rank in ranks:
        assert {name: ours["ids"] for name, (_, ours) in rank["compared"].items()} == {
            name: theirs["ids"] for name, (theirs, _) in rank["compared"].items()
        }
        assert {name: ours["fused"] for name, (_, ours) in rank["compared"].items()} == {
            name: sum(map(len, theirs["ids"])) for name, (theirs, _) in rank["compared"].items()
        }


def test_a_sharded_loader_is_split_exactly_once(ranks):
    for name in ranks[0]["sharded"]:
        shares = [list(chain.from_iterable(rank["sharded"][name]["ids"])) for rank in ranks]
        assert (list(map(len, shares)), set(chain(*shares))) == ([8, 8], set(range(7))), name


def wrapped(**options):
    data = [{"image": torch.arange(4.0).view(1, 2, 2) + index, "id": index} for index in range(4)]
    loader = D.DataLoader(D.Dataset(data, M.Compose([M.ShiftIntensityd("image", 1)])), batch_size=2)
    return gpuload.wrap(loader, output_device="cpu", **options)


def rebuilt(loader, **options):
    return torch_data.DataLoader(
        loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn, **options
    )


def test_one_of_our_class_shares_the_cache_and_the_state():
    first = wrapped(transform=T.Flipd("image", 0))
    second = update_dataloader(first, ReproducibleBatchSampler(first.batch_sampler))
    assert_alike(list(second), list(first))
    assert (
        second.cache is first.cache and second.state_dict() == first.state_dict() and first.cache.stats().decoded == 4
    )


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_one_of_torchs_applies_the_further_steps(options):
    ours = wrapped(transform=T.Flipd("image", 0))
    assert_alike(list(rebuilt(ours, **options)), list(ours))
    assert isinstance(ours.dataset, D.Dataset) and len(pickle.loads(pickle.dumps(ours.dataset))) == 4


def test_one_of_torchs_says_once_that_it_is_slow_and_can_be_wrapped_again(caplog):
    ours = wrapped(transform=T.Flipd("image", 0))
    slow = rebuilt(ours)
    assert ids_of(slow) == ids_of(slow) == [0, 1, 2, 3]
    assert caplog.text.count("Wrap it again") == 1
    fast = gpuload.wrap(slow)
    assert_alike(list(fast), list(slow))
    stats = ours.cache.stats()
    assert fast.cache is ours.cache and stats.vram_hits + stats.host_hits == 4


def test_one_of_torchs_still_reshuffles():
    loader = rebuilt(gpuload.wrap(D.DataLoader(D.Dataset([{"id": index} for index in range(9)]), shuffle=True)))
    assert ids_of(loader) != ids_of(loader)


def test_a_subclass_keeps_its_attributes():
    class Weighted(D.DataLoader):
        class_weights = (1, 2)

    assert gpuload.wrap(Weighted(D.Dataset([{"id": 0}]))).class_weights == (1, 2)
