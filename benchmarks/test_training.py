"""What training sees on a GPU: a 3D U-Net step alone, and fed from each tier."""

import monai.networks.nets
import pytest
import torch

import gpuload
from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.scoreboard import NearLimit, Row
from benchmarks.workloads import CT, CT_AUGMENT, TIERS

pytestmark = pytest.mark.skipif(not ON_GPU, reason="without a GPU, the loader and the step share the cores")

BUDGETS = TIERS | {"disk": {"vram_budget": 0, "host_budget": 0}}
ROWS = {tier: Row(f"U-Net step, {tier}", "ms", (NearLimit(1.01 if tier == "VRAM" else 1.03),)) for tier in BUDGETS}


class Training:
    def __init__(self, batches):
        self.batches = batches
        self.model = monai.networks.nets.UNet(3, 1, 2, (16, 32, 64, 128, 256), (2,) * 4, num_res_units=2).to(DEVICE)
        self.optimiser = torch.optim.Adam(self.model.parameters(), 1e-4)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for batch in self.batches:
            self.optimiser.zero_grad()
            torch.nn.functional.cross_entropy(self.model(batch["image"]), batch["label"][:, 0].long()).backward()
            yield self.optimiser.step()


def loader_of(size, **options):
    recipe = CT_AUGMENT.recipe(gpuload.transforms)
    dataset = gpuload.CacheDataset(CT.files(size), recipe, progress=False, device=DEVICE, **options)
    return gpuload.DataLoader(dataset, batch_size=2, shuffle=True, seed=0, persistent_workers=True)


@pytest.mark.parametrize("tier", BUDGETS)
def test_fed(tier, size, stopwatch, tmp_path):
    loader = loader_of(size, **BUDGETS[tier], cache_dir=tmp_path if tier == "disk" else None)
    stopwatch.per_batch([ROWS[tier]], "gpuload", Training(loader))


def test_alone(size, stopwatch):
    stopwatch.per_batch(list(ROWS.values()), "limit: the step alone", Training(list(loader_of(size))))
