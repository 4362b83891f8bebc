"""What each of two ranks sees, for test_ranks.py."""

import json
import sys
from pathlib import Path

import monai.data as D
import monai.transforms as M
import torch
import torch.distributed as dist

import gpuload

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank, seen = dist.get_rank(), {}
torch.manual_seed(0)
files = json.loads((folder / "files.json").read_text())


def dataset(files=files):
    steps = [M.LoadImaged("image", ensure_channel_first=True), M.RandSpatialCropd("image", 4)]
    return D.Dataset(files, M.Compose(steps))


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


def train(loader, sampler=None):
    """A collective for every batch, which would hang on unequal counts."""
    epochs = []
    for epoch in range(3):
        if sampler is not None:
            sampler.set_epoch(epoch)
        epochs.append([])
        for batch in loader:
            dist.all_reduce(torch.ones(1))
            epochs[-1].append(batch["id"].tolist())
    return epochs


sharded = gpuload.wrap(D.DataLoader(dataset(), batch_size=2, shuffle=True), shard=True)
seen["sharded"] = train(sharded)
seen["decoded"] = sharded.cache.stats().decoded

sampler = torch.utils.data.DistributedSampler(files)
seen["sampled"] = train(gpuload.wrap(D.DataLoader(dataset(), batch_size=2, sampler=sampler)), sampler)
seen["sampler's last"] = list(sampler)
seen["sampler replaced"] = train(
    gpuload.wrap(D.DataLoader(dataset(), batch_size=2, sampler=sampler), shard=True), sampler
)

exact = gpuload.wrap(D.DataLoader(dataset()), shard="exact")
if rank == 0:
    seen["validated alone"] = ids(gpuload.wrap(D.DataLoader(dataset()))), ids(exact)
dist.barrier()
seen["exact"] = ids(exact)
seen["draws"] = [batch["image"].affine.flatten().tolist() for batch in gpuload.wrap(D.DataLoader(dataset()), seed=0)]
seen["foreign"] = ids(gpuload.DataLoader([{"id": index} for index in range(7)], shard=True))

split_twice = gpuload.wrap(D.DataLoader(dataset(files[rank:6:2])), shard=True)
dist.barrier()  # a rank waits only so long for the other's list
try:
    ids(split_twice)
except ValueError as error:
    seen["split twice"] = str(error)

on_disk = gpuload.wrap(D.DataLoader(dataset()), cache_dir=folder / "cache")
dist.barrier()
ids(on_disk)
seen["decoded for the disk"] = on_disk.cache.stats().decoded

(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
