"""A long run, with everything that a training script does to a loader, holds no more at its end than early on."""

import gc
import itertools
import threading

import psutil

import gpuload
from gpuload import transforms as T
from tests.support import volume

BATCHES = 100_000


def test_100_000_batches_with_epochs_breaks_and_budget_changes(tmp_path):
    samples = [
        {"image": volume((1, 12, 12, 12), i), "label": volume((1, 12, 12, 12), i) > 1, "id": i} for i in range(64)
    ]
    both = ("image", "label")
    recipe = [
        T.ScaleIntensityd("image"),
        T.RandCropByPosNegLabeld(both, "label", 4, num_samples=2),
        T.RandFlipd(both, 0.5),
    ]
    dataset = gpuload.CacheDataset(
        samples, recipe, progress=False, cache_dir=tmp_path, vram_budget="1GB", host_budget=0
    )
    loader, process = gpuload.DataLoader(dataset, 2, shuffle=True, seed=0), psutil.Process()
    budgets = itertools.cycle([("1GB", 0), (200_000, "1GB"), (0, "1GB")])

    def run(batches):
        for epoch in itertools.count():
            for step, _ in enumerate(loader):
                batches -= 1
                if epoch % 7 == 3 and step == 5:
                    break
                if epoch % 100 in (0, 1) and step == 9:  # an epoch from disk, then back into memory
                    dataset.cache.set_budget(*((100_000, 0) if epoch % 100 == 0 else next(budgets)))
            if batches <= 0 and epoch % 100 == 50:
                gc.collect()
                memory = process.memory_info()
                return memory.rss, len(gc.get_objects()), threading.active_count(), process.num_fds()

    early, late = run(BATCHES // 4), run(BATCHES - BATCHES // 4)
    memory, objects, threads, files = (after - before for before, after in zip(early, late, strict=True))
    # 75,000 batches lie between the two, so these are 0.2 KiB and a thirtieth of an object for each.
    assert memory < 16 << 20 and objects < 2500 and threads <= 0 and files <= 0
    assert dataset.cache.stats().decoded == len(samples)
