"""The ranks of a node share one host tier."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DistributedSampler

import gpuload
from gpuload import transforms as T
from gpuload.cache import node_memory, node_tier
from tests.support import assert_identical, save_nifti, volume

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a memfd")

SCANS, SHAPE = 8, (24, 24, 24)
SAMPLE_BYTES = 5 * 24**3
BOTH = ("image", "label")


@pytest.fixture
def files(tmp_path):
    label = (volume(SHAPE) > 1).astype(np.uint8)
    return [
        {
            "image": save_nifti(tmp_path / f"image{i}.nii", volume(SHAPE, i)),
            "label": save_nifti(tmp_path / f"label{i}.nii", np.roll(label, i)),
            "id": i,
        }
        for i in range(SCANS)
    ]


def recipe():
    return [T.LoadImaged(BOTH, ensure_channel_first=True), T.RandCropByPosNegLabeld(BOTH, "label", 4, num_samples=2)]


def shared_files():
    """How many descriptors and maps of the node's memory this process has."""
    gc.collect()
    links = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return sum("memfd:gpuload" in text for text in links + Path("/proc/self/maps").read_text().splitlines())


@pytest.fixture
def rank(monkeypatch):
    """Makes a dataset as another rank of one job would, though in this process."""
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", uuid.uuid4().hex)

    def make(files, device="cpu", steps=None, **options):
        node_tier._joined.clear()
        with monkeypatch.context() as patch:
            patch.setenv("LOCAL_WORLD_SIZE", "2")
            dataset = gpuload.CacheDataset(files, steps or recipe(), progress=False, device=device, **options)
            assert dataset.cache.tiers.memory.node is not None
        return dataset

    return make


def epoch(dataset, number, of_rank):
    sampler = DistributedSampler(dataset, 2, of_rank)
    sampler.set_epoch(number)
    return list(gpuload.DataLoader(dataset, 2, sampler=sampler, seed=0, meta=True))


def assert_as_alone(ranks, files, device="cpu", epochs=4):
    alone = gpuload.Dataset(files, recipe(), device=device)
    for number in range(epochs):
        for index, dataset in enumerate(ranks):
            assert_identical(epoch(dataset, number, index), epoch(alone, number, index))


@pytest.mark.parametrize("options", [{"vram_budget": 0}, {"vram_budget": "1GB"}, {"runtime_cache": True}])
def test_each_sample_is_decoded_once_and_held_once(rank, files, device, options):
    ranks = [rank(files, device, host_budget=int(0.7 * SCANS * SAMPLE_BYTES), **options) for _ in range(2)]
    assert_as_alone(ranks, files, device)
    for dataset in ranks:
        dataset.cache.fill()
    stats = [dataset.cache.stats() for dataset in ranks]
    assert [each.decoded for each in stats] == [SCANS // 2] * 2
    assert all(each.host_items + each.vram_items == SCANS for each in stats)
    assert all(0 < each.host_bytes <= each.host_budget for each in stats)
    assert all(each.host_items == 0 for each in stats) == (options.get("vram_budget") == "1GB")


def test_what_a_full_node_cannot_take_goes_to_vram_or_is_rebuilt(rank, files, device):
    ranks = [rank(files, device, host_budget=2 * SAMPLE_BYTES, vram_budget=2 * SAMPLE_BYTES) for _ in range(2)]
    assert_as_alone(ranks, files, device)
    for stats in (dataset.cache.stats() for dataset in ranks):
        assert 0 < stats.host_bytes <= stats.host_budget and 0 < stats.vram_bytes <= stats.vram_budget


def test_ranks_with_other_files_or_values_keep_their_own(rank, files):
    first = rank(files)
    first.cache.fill()
    others = [item | {"id": -item["id"]} for item in files[:4] + files[:3:-1]]
    second = rank(others)
    assert_as_alone([second], others)
    second.cache.fill()
    assert second.cache.stats().decoded == 4


def test_a_new_list_is_shared_again_with_nothing_decoded(rank, files, monkeypatch):
    ranks = [rank(files), rank(files)]
    assert_as_alone(ranks, files, epochs=1)
    for dataset in ranks:
        with monkeypatch.context() as patch:
            patch.setenv("LOCAL_WORLD_SIZE", "2")
            node_tier._joined.clear()
            dataset.set_data(files[:1:-1])
    assert_as_alone(ranks, files[:1:-1], epochs=3)
    assert [dataset.cache.stats().decoded for dataset in ranks] == [0, 0]


def test_the_old_memory_counts_against_the_budget_while_a_new_list_takes_over(rank, files, monkeypatch):
    dataset = rank(files, host_budget=int(1.6 * SCANS * SAMPLE_BYTES), num_workers=SCANS)
    dataset.cache.fill()
    old = dataset.cache.stats()
    with monkeypatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", "2")
        dataset.set_data(files[::-1])
    assert 0 < dataset.cache.stats().host_bytes <= old.host_budget - old.host_bytes
    dataset.cache.fill()
    assert dataset.cache.stats().host_items == SCANS
    assert_as_alone([dataset], files[::-1], epochs=1)


def test_images_are_shared_beside_large_values_that_each_rank_pays_for(rank, files):
    step = gpuload.deterministic(lambda item: item | {"large": volume((1, 32, 32, 32)), "list": np.zeros(5000)})
    ranks = [rank(files, steps=[recipe()[0], step], host_budget=size) for size in ("100MB", "100MB", 30_000)]
    for dataset in ranks:
        dataset.cache.fill()
    writer, reader, poor = (dataset.cache.stats() for dataset in ranks)
    assert (writer.decoded, reader.decoded, reader.host_items) == (SCANS, 0, SCANS)
    assert 40_000 * SCANS < reader.host_bytes < 45_000 * SCANS and poor.host_items == poor.host_bytes == 0
    ranks[1].cache.set_budget(host=0)
    assert ranks[1].cache.stats().host_items == ranks[1].cache.stats().host_bytes == 0


def test_values_that_cannot_be_sent_stay_with_their_rank(rank, files):
    step = gpuload.deterministic(lambda item: item | {"lock": threading.Lock()})
    for dataset in [rank(files, steps=[recipe()[0], step]) for _ in range(2)]:
        dataset.cache.fill()
        assert (dataset.cache.stats().decoded, dataset.cache.stats().host_items) == (SCANS, SCANS)


@pytest.mark.parametrize("end", ["drop", "clear", "budget"])
def test_nothing_is_left_once_all_ranks_have_let_go(rank, files, end):
    before = shared_files()
    ranks = [rank(files), rank(files)]
    assert_as_alone(ranks, files, epochs=2)
    assert shared_files() > before
    if end == "drop":
        ranks.clear()
    for index in range(len(ranks)):
        ranks[index].cache.clear() if end == "clear" else ranks[index].cache.set_budget(host=2 * SAMPLE_BYTES)
        assert ranks[index].cache.stats().host_bytes <= 2 * SAMPLE_BYTES
    assert shared_files() == before
    assert_as_alone(ranks, files, epochs=1)


def test_a_peer_of_another_user_is_given_nothing_and_trusted_with_nothing(monkeypatch):
    name, own = uuid.uuid4().hex, threading.current_thread()
    first = node_memory.NodeMemory.join(name)
    monkeypatch.setattr(node_memory, "_JOIN_SECONDS", 0.2)
    monkeypatch.setattr(node_memory, "_is_own_user", lambda link: threading.current_thread() is own)
    with pytest.raises(TimeoutError):
        node_memory.NodeMemory.join(name)
    monkeypatch.setattr(node_memory, "_is_own_user", lambda link: threading.current_thread() is not own)
    with pytest.raises(PermissionError):
        node_memory.NodeMemory.join(name)
    assert first.member == 1


_KILLED_RANK = """
import json, sys, gpuload
from gpuload.cache.node_memory import NodeMemory
from tests.cache.test_node import recipe
dataset = gpuload.CacheDataset(json.loads(sys.argv[1]), recipe(), progress=False, device="cpu")
for index in range(3):
    dataset[index]
NodeMemory.commit = lambda *_: (print(flush=True), input())
dataset[3]
"""


def test_the_others_go_on_when_the_first_rank_is_killed_in_the_middle_of_a_sample(rank, files):
    command, root = [sys.executable, "-c", _KILLED_RANK, json.dumps(files)], Path(__file__).resolve().parents[2]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=root, env=os.environ | {"LOCAL_WORLD_SIZE": "2"}, **pipes) as first:
        assert first.stdout.readline()
        second = rank(files)
        claims, key = second.cache.tiers.memory.node.claims, second.cache.tiers.identify(files[3]).digest
        assert not claims.take(key)
        first.send_signal(signal.SIGKILL)
    assert claims.take(key)
    claims.release(key)
    second.cache.fill()
    assert (second.cache.stats().decoded, second.cache.stats().host_items) == (SCANS - 3, SCANS)
    assert_as_alone([second], files)
