"""MONAI's side of the race, with the speed settings that it offers. MONAI is imported only if it races."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch

from gpuload.cli.recipe import BOTH, SCANS_PER_BATCH, head, tail
from gpuload.cli.task import Task
from gpuload.io.paths import Sample


def monai_loader(
    kind: str, samples: list[Sample], options: dict[str, Any], task: Task, device: torch.device, workers: int, seed: int
) -> Any:
    """A loader over the dataset class named `kind`, which is built with `options`."""
    data = importlib.import_module("monai.data")
    in_memory = kind == "CacheDataset"
    place = device if in_memory else torch.device("cpu")
    dataset = getattr(data, kind)(samples, _recipe(task, place, in_memory).set_random_state(seed), **options)
    batching = {"batch_size": SCANS_PER_BATCH, "shuffle": True}
    if place.type == "cuda":  # a cache on the GPU, as in MONAI's guide to fast training; workers cannot share it
        return data.ThreadDataLoader(dataset, num_workers=0, **batching)
    return data.DataLoader(
        dataset, num_workers=workers, persistent_workers=True, pin_memory=device.type == "cuda", **batching
    )


def _recipe(task: Task, device: torch.device, stores_indices: bool) -> Any:
    transforms = importlib.import_module("monai.transforms")
    cached = [*head(transforms, task), transforms.EnsureTyped(BOTH, device=device, track_meta=False)]
    crop = {}
    if stores_indices:  # not on disk, where they would double what each sample reads
        cached.append(transforms.FgBgToIndicesd("label"))
        crop = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    drawn = tail(transforms, task, crop, {"spatial_size": task.patch, "cache_grid": True, "device": device})
    # Metadata costs more than the random steps do. Its switch is global, and the head needs affines, so it is off
    # for the tail only. MONAI's caching ends at a bare function, so the threads of a fill never reach the switch.
    return transforms.Compose([*cached, partial(_track_meta, False), *drawn, partial(_track_meta, True)])


def _track_meta(tracks: bool, sample: Any) -> Any:
    importlib.import_module("monai.data").set_track_meta(tracks)
    return sample
