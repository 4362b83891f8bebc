"""A small loader for each tier of the cache, with few kernels."""

import gpuload
from tests.support import scan_head

BOTH = ("image", "label")
TIERS = {
    "vram": {"vram_budget": "1GB"},
    "host": {"vram_budget": 0},
    "disk": {"vram_budget": 0, "host_budget": 0},
    "none": {"cache_num": 0},
    "mixed": {"vram_budget": 70_000, "host_budget": 80_000},
    "default": {},
}


def light_steps(T=gpuload.transforms):
    crop = T.RandCropByPosNegLabeld(BOTH, "label", (8, 8, 8), num_samples=2)
    return [*scan_head(T)[:2], crop, T.RandFlipd(BOTH, 0.5, 0)]


def loader_of(files, tier, folder=None, **options):
    """The tiers "disk" and "mixed" need a `folder`."""
    options = TIERS[tier] | ({"cache_dir": folder} if tier in ("disk", "mixed") else {}) | options
    dataset = gpuload.CacheDataset(files, light_steps(), progress=False, **options)
    return gpuload.DataLoader(dataset, 2, shuffle=True, seed=0)


def trained_on(loader, epochs):
    """Stands for training: each batch is read on the current stream, and then dropped."""
    return [batch["image"] * 1 for _ in range(epochs) for batch in loader]
