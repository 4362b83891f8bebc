"""MONAI with every speed setting that it offers: no metadata, no cache copies, stored crop indices, a kept grid."""

from __future__ import annotations

from contextlib import contextmanager
from functools import lru_cache

import monai.data
from monai import transforms as T

from benchmarks.machine import CORES, DEVICE, ON_GPU
from benchmarks.recipes import CT_PATCH
from benchmarks.timing import OnDevice
from benchmarks.workloads import CT, CT_AUGMENT, Data, Workload

WORKERS = f"MONAI: {CORES} workers"
IN_PROCESS = "MONAI: on GPU" if ON_GPU else "MONAI: a thread"


def fill(data: Data, files: list[dict], on_gpu: bool = False) -> monai.data.CacheDataset:
    load, *rest = data.head(T)
    upload = [T.EnsureTyped(data.file_keys, device=DEVICE)] if on_gpu else []
    return monai.data.CacheDataset(
        files, T.Compose([load, *upload, *rest]), num_workers=CORES, progress=False, copy_cache=False
    )


@lru_cache(maxsize=1)
def head_outputs(data: Data, size: str) -> list[dict]:
    """What MONAI caches. The peers start from this, so that the files are decoded once for all of them."""
    return list(fill(data, data.files(size)))


@contextmanager
def loader(workload: Workload, size: str, setting: str):
    device = DEVICE if setting == IN_PROCESS else "cpu"
    cached, options = [T.EnsureTyped(workload.data.file_keys, device=device, track_meta=False)], {}
    if workload.data is CT:
        cached.append(T.FgBgToIndicesd("label", image_key="image"))
        options["crop_options"] = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    if workload is CT_AUGMENT:
        options["affine_options"] = {"spatial_size": CT_PATCH, "cache_grid": True, "device": device}
    recipe = T.Compose([*cached, *workload.tail(T, **options)])
    dataset = monai.data.CacheDataset(head_outputs(workload.data, size), recipe, progress=False, copy_cache=False)
    batching = {"batch_size": workload.batch_size, "shuffle": True}
    monai.data.set_track_meta(False)
    try:
        if setting == IN_PROCESS:
            yield monai.data.ThreadDataLoader(dataset, num_workers=0, **batching)
        else:
            yield OnDevice(
                monai.data.DataLoader(
                    dataset, num_workers=CORES, persistent_workers=True, pin_memory=ON_GPU, **batching
                )
            )
    finally:
        monai.data.set_track_meta(True)
