"""The loader in one process: torch's arguments, what batches look like, and the faults of a training loop."""

import collections
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, SequentialSampler, Subset, WeightedRandomSampler

import gpuload
from gpuload import transforms as T
from gpuload.backend import get_device
from gpuload.loader import fused
from gpuload.loader.delivery import Delivery
from tests.loader.numbered import numbered
from tests.support import assert_identical, assert_same, numpy, save_nifti, scan_recipe, volume, write_scans


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": 20},
        {"batch_size": 20, "drop_last": True},
        {"batch_size": 2, "sampler": [5, 5, 0, -1, 3]},
        {"batch_sampler": [[1], [4, 2, 2], [6, 0]]},
        {"batch_sampler": BatchSampler(SequentialSampler(range(7)), 4, False)},
    ],
)
@pytest.mark.parametrize("kind", [gpuload.CacheDataset, gpuload.Dataset])
def test_batches_are_made_up_as_in_torch(options, kind):
    dataset = numbered(7, kind=kind)
    ours, theirs = gpuload.DataLoader(dataset, **options), torch.utils.data.DataLoader(dataset.data, **options)
    assert ids(ours) == ids(ours) == ids(theirs)
    assert len(ours) == len(theirs)


def test_an_empty_dataset_has_no_batches():
    assert list(gpuload.DataLoader(numbered(0), 2)) == []


def test_shuffling_covers_each_sample_once_in_an_even_order():
    loader = gpuload.DataLoader(numbered(5), 2, shuffle=True, seed=0)
    orders = np.array([np.concatenate(ids(loader)) for _ in range(2000)])
    assert (np.sort(orders) == np.arange(5)).all()
    assert len(np.unique(orders, axis=0)) == 120
    counts = np.array([np.bincount(column) for column in orders.T])
    assert np.abs(counts - 400).max() < 4.5 * np.sqrt(2000 * 0.2 * 0.8)


def test_a_weighted_sampler_and_an_endless_one_are_followed():
    weighted = WeightedRandomSampler([0, 1, 0, 1], 50)
    assert set(np.concatenate(ids(gpuload.DataLoader(numbered(4), 5, sampler=weighted)))) == {1, 3}
    endless = iter(gpuload.DataLoader(numbered(4), 2, sampler=(i % 3 for i in range(10**12))))
    assert [next(endless)["id"].tolist() for _ in range(300)][-2:] == [[2, 0], [1, 2]]
    with pytest.raises(IndexError, match="index 9"):
        list(gpuload.DataLoader(numbered(4), sampler=[0, 9]))
    with pytest.raises(TypeError, match="float"):  # the weights in place of a sampler
        list(gpuload.DataLoader(numbered(4), sampler=[0.2, 0.8]))


def test_a_subset_fills_only_its_own_samples():
    dataset = numbered(8)
    assert ids(gpuload.DataLoader(Subset(dataset[2:], [4, 0, 1]), 2)) == [[6, 2], [3]]
    assert dataset.cache.stats().decoded == 3


def test_other_keys_are_collated_as_in_torch(device):
    def extras(i):
        return {
            "int": i,
            "float": i / 2,
            "bool": i > 0,
            "text": f"s{i}",
            "small": np.int16(i),
            "vector": np.arange(3.0) + i,
            "list": [i, i + 1],
            "nested": {"a": i},
            "tensor": torch.tensor([i]),
        }

    items = [{"image": volume((1, 4, 4)), **extras(i)} for i in range(3)]
    dataset = gpuload.CacheDataset(items, T.RandFlipd("image"), progress=False, device=device)
    batch = next(iter(gpuload.DataLoader(dataset, 3)))
    assert type(batch) is dict and batch.pop("image").device == batch["int"].device == get_device(device).place
    assert_identical(batch, torch.utils.data.default_collate([extras(i) for i in range(3)]))


Pair = collections.namedtuple("Pair", "image label")


def test_tuples_and_bare_arrays(device, tmp_path):
    arrays = [volume((1, 4, 5), seed) for seed in range(2)]
    flipped = torch.from_numpy(np.stack(arrays)[:, :, ::-1].copy())

    def first(items, transform):
        dataset = gpuload.CacheDataset(items, transform, progress=False, device=device)
        return next(iter(gpuload.DataLoader(dataset, 2)))

    assert_identical(first(arrays, T.RandFlip(1, 0)), flipped)
    assert_identical(first([(a, 7) for a in arrays], T.RandFlip(1, 0)), [flipped, torch.tensor([7, 7])])
    pair = first([Pair(a, a) for a in arrays], T.RandFlip(1, 0))
    assert type(pair) is Pair
    assert_identical(pair, [flipped, flipped])
    paths = [(save_nifti(tmp_path / f"{i}.nii", a[0]), "a name") for i, a in enumerate(arrays)]
    loaded = first(paths, [T.LoadImage(), T.EnsureChannelFirst(), T.RandFlip(1, 0)])
    assert_identical(loaded, [flipped, ["a name"] * 2])


def test_samples_of_different_types_and_ranks_share_a_dataset(device):
    arrays = [volume((1, 4, 4), 0), volume((1, 4, 4), 1, np.uint8), volume((2, 3, 3, 3), 2), volume((1, 4, 4), 3)]
    dataset = gpuload.CacheDataset(arrays, T.RandFlip(1, 0), progress=False, device=device)
    for batch, array in zip(gpuload.DataLoader(dataset), arrays, strict=True):
        assert_same(batch[0], array[:, ::-1])
    mixed = next(iter(gpuload.DataLoader(dataset, 3, sampler=[0, 1, 3])))
    assert_same(mixed, np.stack([arrays[i][:, ::-1] for i in (0, 1, 3)]))


def test_crops_are_flattened_and_a_collate_fn_gets_them_as_lists(tmp_path, device):
    dataset = gpuload.CacheDataset(write_scans(tmp_path, 2), scan_recipe(), progress=False, device=device)
    [batch] = gpuload.DataLoader(dataset, 2, seed=0)
    assert batch["image"].shape == (4, 1, 8, 8, 8) and batch["id"].tolist() == [0, 0, 1, 1]
    [items] = gpuload.DataLoader(dataset, 2, seed=0, collate_fn=lambda items: items)
    assert [[crop["id"] for crop in crops] for crops in items] == [[0, 0], [1, 1]]
    assert_same(gpuload.list_data_collate(items)["image"], batch["image"])
    assert [len(crops) for crops in gpuload.DataLoader(dataset, None)] == [2, 2]


def test_unequal_shapes_name_the_files_and_padding_mends_them(tmp_path, device):
    import monai

    files = write_scans(tmp_path, 2)
    both = ("image", "label")
    recipe = [T.LoadImaged(both), T.EnsureChannelFirstd(both)]
    dataset = gpuload.CacheDataset(files, recipe, progress=False, device=device)
    with pytest.raises(
        gpuload.DataError, match=r"image_0.nii.gz has \(1, 20, 19, 18\).*image_1.nii.gz has \(1, 21, 20, 16\)"
    ):
        list(gpuload.DataLoader(dataset, 2))
    [padded] = gpuload.DataLoader(dataset, 2, collate_fn=gpuload.pad_list_data_collate)
    theirs = monai.transforms.LoadImaged(both, ensure_channel_first=True)
    wanted = monai.data.pad_list_data_collate([theirs(item) for item in files])
    for key in (*both, "id"):
        assert_same(padded[key], wanted[key])


def test_seeds_repeat_a_run_and_everything_else_draws_differently(device):
    def run(**options):
        dataset = gpuload.CacheDataset(
            [np.zeros((1, 3, 3), np.float32)] * 4, T.RandGaussianNoise(1), progress=False, device=device
        )
        loader = gpuload.DataLoader(dataset, 2, shuffle=True, **options)
        return np.concatenate([numpy(batch) for _ in range(3) for batch in loader])

    def after(seeding):
        seeding(5)
        return run()

    assert len(np.unique(run(seed=1), axis=0)) == 12
    assert_same(run(seed=1), run(seed=1))
    assert_same(after(torch.manual_seed), after(torch.manual_seed))
    assert_same(after(gpuload.set_determinism), after(gpuload.set_determinism))
    gpuload.set_determinism(None)
    assert_same(*(run(generator=torch.Generator().manual_seed(2)) for _ in range(2)))
    assert (run(seed=1) != run(seed=2)).all() and (run() != run()).all()


def test_draws_do_not_depend_on_the_size_of_a_block(tmp_path, monkeypatch):
    dataset = gpuload.CacheDataset(write_scans(tmp_path, 5), scan_recipe(), progress=False, device="cpu")

    def run():
        loader = gpuload.DataLoader(dataset, 2, shuffle=True, seed=0)
        return [batch for _ in range(30) for batch in loader]

    wanted = run()
    monkeypatch.setattr(fused, "_FIRST_BLOCK_SAMPLES", 1)
    monkeypatch.setattr(fused, "_MOST_BLOCK_ROWS", 5)
    assert_identical(run(), wanted)


def test_set_epoch_returns_to_an_epoch():
    loader = gpuload.DataLoader(numbered(6), 2, shuffle=True, seed=0)
    first, second = list(loader), list(loader)
    loader.set_epoch(1)
    assert_identical(list(loader), second)
    loader.sampler.set_epoch(0)  # A trainer does this, and may do it for many passes.
    assert not torch.equal(next(iter(loader))["image"], first[0]["image"])
    loader.set_epoch(0)
    assert_identical(list(loader) + list(loader), first + second)


def test_batches_are_the_callers_own(device):
    dataset = numbered(4, device, T.RandFlipd("image", 0))
    loader = gpuload.DataLoader(dataset, 2)
    kept = list(loader)
    for batch in loader:
        batch["image"].zero_(), batch["id"].zero_()
    dataset[0]["image"].zero_()
    assert_identical(list(loader), kept)
    assert_same(kept[1]["image"], np.stack([item["image"] for item in dataset.data[2:]]))


def test_a_step_that_writes_into_its_input_changes_neither_the_cache_nor_the_list(device):
    def vandal(sample):
        sample["image"] += 1
        sample["tags"].append("x")
        return sample

    items = [{"image": np.zeros((1, 2, 2), np.float32), "tags": []}]
    for steps in ([vandal], [gpuload.deterministic(vandal)], [T.EnsureTyped("image"), vandal]):
        dataset = gpuload.CacheDataset(items, steps, progress=False, device=device)
        for _ in range(3):
            [batch] = gpuload.DataLoader(dataset)
            assert batch["image"].unique().tolist() == [1] and len(batch["tags"]) == 1
    assert not items[0]["image"].any() and not items[0]["tags"]


@pytest.mark.parametrize("mark", [gpuload.deterministic, lambda step: step])
def test_a_step_cannot_write_into_other_containers_either(mark):
    def vandal(sample):
        sample["counts"]["calls"] += 1
        sample["seen"].add(len(sample["seen"]))
        return sample

    items = [collections.OrderedDict(counts=collections.Counter(), seen=set())]
    dataset = gpuload.Dataset(items, mark(vandal), device="cpu")
    assert dataset[0] == dataset[0] == {"counts": {"calls": 1}, "seen": {0}}
    assert items == [{"counts": {}, "seen": set()}]


@pytest.mark.parametrize("collate_fn", [None, gpuload.list_data_collate])
def test_tensors_of_the_head_that_are_no_images_are_held_for_the_callers_stream(collate_fn, device):
    def with_extra(sample):
        return sample | {"extra": [torch.tensor([sample["id"]], device=device)]}

    dataset = numbered(3, device, gpuload.deterministic(with_extra), gpuload.Dataset)
    assert [int(batch["extra"][0]) for batch in gpuload.DataLoader(dataset, collate_fn=collate_fn)] == [0, 1, 2]


@pytest.mark.parametrize("kind", [gpuload.CacheDataset, gpuload.Dataset])
def test_two_iterators_at_once(kind):
    together, apart = (gpuload.DataLoader(numbered(6, kind=kind), 2, shuffle=True, seed=0) for _ in range(2))
    pairs = list(zip(together, together, strict=True))
    assert_identical([list(epoch) for epoch in zip(*pairs, strict=True)], [list(apart), list(apart)])


@pytest.mark.parametrize("persistent", [False, True])
def test_abandoned_iterators_leave_no_threads(persistent, workers_alive):
    loader = gpuload.DataLoader(numbered(50, kind=gpuload.Dataset), 2, num_workers=3, persistent_workers=persistent)
    for _ in range(20):
        next(iter(loader))
        for _ in loader:
            break
    if persistent:
        assert 0 < len(workers_alive(patience=0)) <= 3
        loader.close()
    assert not workers_alive()
    assert len(list(loader)) == 25


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGINT); time.sleep(30)"])
def test_a_process_ends_with_an_iterator_still_open(ending):
    script = f"""
import os, signal, time, numpy as np, gpuload
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
slow = gpuload.deterministic(lambda x: time.sleep(0.05) or x)
dataset = gpuload.Dataset([np.ones((1, 2, 2))] * 100_000, slow, device="cpu")
running = iter(gpuload.DataLoader(dataset, persistent_workers=True))
next(running)
{ending}
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], timeout=600, capture_output=True, text=True
    )
    assert done.returncode == 0 if ending == "pass" else "KeyboardInterrupt" in done.stderr


def test_own_steps_need_not_be_thread_safe():
    scratch = {}

    @gpuload.deterministic
    def racy(sample):
        scratch["id"] = sample["id"]
        time.sleep(0.002)
        return sample | {"echo": scratch["id"]}

    for batch in gpuload.DataLoader(numbered(40, transform=racy, kind=gpuload.Dataset), 4, num_workers=4):
        assert_same(batch["echo"], batch["id"])


@pytest.mark.parametrize("waits_for", ["memory", "a claim"])
def test_a_step_that_mixes_in_another_sample_does_not_wait_for_workers_that_wait_for_it(tmp_path, waits_for):
    script = f"""
import threading, numpy as np, gpuload
from gpuload.cache import builder as head
from gpuload.cache import tiers
tiers._PATIENCE_SECONDS = 1000
if {waits_for == "memory"}:
    head.ram = lambda: (1, 1)
inside, mixing, decode = [], threading.Event(), head.Builder.decode
def late(self, samples):  # so that workers are at it when the step begins
    if samples[0]:
        mixing.wait(0.5)
    return decode(self, samples)
head.Builder.decode = late
def mix(x):
    if inside:
        return x
    inside.append(mixing.set())
    other = dataset[(int(x.max()) + 1) % 12]
    inside.clear()
    return other
own = gpuload.deterministic(lambda x: x)
folder = {None if waits_for == "memory" else str(tmp_path)!r}
arrays = [np.full((1, 2, 2), i) for i in range(12)]
dataset = gpuload.PersistentDataset(arrays, [own, mix], folder, cache_num=0, device="cpu")
assert [int(batch.max()) for batch in gpuload.DataLoader(dataset, num_workers=4)] == [*range(1, 12), 0]
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], timeout=600, check=True)


def test_indexing_a_dataset():
    dataset = numbered(3)
    assert [item["id"] for item in dataset] == [0, 1, 2] and dataset[-1]["id"] == dataset[np.int64(2)]["id"] == 2
    assert (dataset[0]["image"] != dataset[0]["image"]).all()
    plain = gpuload.Dataset(dataset.data, device="cpu")
    assert_identical(plain[1], dataset.data[1])


def test_the_progress_bar(capsys):
    gpuload.CacheDataset([volume((1, 2, 2))] * 5, device="cpu").cache.fill()
    assert "5/5" in capsys.readouterr().err
    numbered(5).cache.fill()
    assert not capsys.readouterr().err


def test_a_sample_keeps_its_metadata_on_another_device(tmp_path):
    [item] = write_scans(tmp_path, 1)
    sample = Delivery(output_device=torch.device("meta")).sent(gpuload.Dataset([item], T.LoadImaged("image"))[0])
    assert sample["image"].is_meta and gpuload.metadata(sample["image"]).source == item["image"]


def test_a_compiled_step_takes_every_batch_without_compiling_again():
    graphs = []
    step = torch.compile(lambda image: image.sin().sum(), backend=lambda graph, _: graphs.append(graph) or graph)
    for batch in gpuload.DataLoader(numbered(6), 2, meta=True):
        assert step(batch["image"]) == batch["image"].sin().sum()
    assert len(graphs) == 1
