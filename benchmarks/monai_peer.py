"""MONAI with every speed setting that it offers: no metadata, no cache copies, stored crop indices, a kept grid."""

from __future__ import annotations

from contextlib import contextmanager
from functools import lru_cache

import monai.data
import numpy as np
import torch
from monai import transforms as T

from benchmarks.machine import CORES, DEVICE, ON_GPU
from benchmarks.timing import OnDevice, long_epochs
from benchmarks.workloads import Data

WORKERS = f"MONAI: {CORES} workers"
IN_PROCESS = "MONAI: on GPU" if ON_GPU else "MONAI: a thread"
SETTINGS = {"workers": WORKERS, "in_process": IN_PROCESS}


class _Plain(T.Transform):
    """Drops the metadata, which the head needed."""

    def __init__(self, device) -> None:
        self.device = device

    def __call__(self, data):
        if isinstance(data, dict):
            return {key: self(value) for key, value in data.items()}
        if isinstance(data, np.ndarray | torch.Tensor):
            return torch.as_tensor(data).as_subclass(torch.Tensor).to(self.device)
        return data


def split(steps: list) -> tuple[list, list]:
    """The steps that MONAI caches, and the rest."""
    cached = T.Compose(steps).get_index_of_first(lambda step: isinstance(step, T.RandomizableTrait))
    return (list(steps), []) if cached is None else (list(steps[:cached]), list(steps[cached:]))


def tuned(steps: list, device="cpu") -> T.Compose:
    """The recipe for a dataset that caches. It changes the steps that it is given."""
    head, tail = split(steps)
    crop = tail[0].cropper if tail and hasattr(tail[0], "cropper") else None
    if isinstance(crop, T.RandCropByPosNegLabel) and tail[0].fg_indices_key is None:
        label = tail[0].label_key
        head.append(T.FgBgToIndicesd(label, image_key=tail[0].image_key, image_threshold=crop.image_threshold))
        tail[0].fg_indices_key, tail[0].bg_indices_key = f"{label}_fg_indices", f"{label}_bg_indices"
    if isinstance(crop, T.RandCropByLabelClasses) and tail[0].indices_key is None:
        label, valid = tail[0].label_key, {"image_key": tail[0].image_key, "image_threshold": crop.image_threshold}
        head.append(T.ClassesToIndicesd(label, num_classes=crop.num_classes, **valid))
        tail[0].indices_key = f"{label}_cls_indices"
    for step in tail:
        if isinstance(step, T.RandAffined):
            _keep_grid(step.rand_affine, getattr(crop, "spatial_size", None), device)
    return T.Compose([*head, _Plain(device), *tail])


def _keep_grid(affine: T.RandAffine, crop_size, device) -> None:
    size = affine.spatial_size or crop_size
    if np.ndim(size) == 1 and min(size) > 0:
        affine.rand_affine_grid.device = affine.resampler.device = device
        affine.spatial_size, affine.cache_grid = size, True
        affine._cached_grid = affine._init_identity_cache(lazy=False)


def cache(samples: list, recipe: T.Compose, **options) -> monai.data.CacheDataset:
    return monai.data.CacheDataset(samples, recipe, num_workers=CORES, progress=False, copy_cache=False, **options)


def fill(data: Data, files: list[dict], on_gpu: bool = False) -> monai.data.CacheDataset:
    load, *rest = data.head(T)
    upload = [T.EnsureTyped(data.file_keys, device=DEVICE)] if on_gpu else []
    return cache(files, T.Compose([load, *upload, *rest]))


@lru_cache(maxsize=1)
def head_outputs(data: Data, size: str) -> list[dict]:
    """What MONAI caches. The peers start from this, so that the files are decoded once for all of them."""
    return list(fill(data, data.files(size)))


def cached(samples: list, steps: list, setting: str) -> monai.data.CacheDataset:
    return cache(samples, tuned(steps, DEVICE if setting == IN_PROCESS else "cpu"))


@contextmanager
def without_metadata():
    monai.data.set_track_meta(False)
    try:
        yield
    finally:
        monai.data.set_track_meta(True)


def loader(dataset, batch_size: int, setting: str) -> OnDevice:
    batching = long_epochs(dataset, batch_size)
    if setting == IN_PROCESS:
        return OnDevice(monai.data.ThreadDataLoader(dataset, num_workers=0, **batching))
    workers = {"num_workers": CORES, "persistent_workers": True, "pin_memory": ON_GPU}
    return OnDevice(monai.data.DataLoader(dataset, **workers, **batching))
