"""What only a real GPU can show."""

import pytest
import torch

import gpuload
from tests.support import assert_identical, scan_recipe, write_scans

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TIERS = {
    "vram": {"vram_budget": "1GB"},
    "host": {"vram_budget": 0},
    "disk": {"vram_budget": 0, "host_budget": 0},
    "none": {"cache_num": 0},
}


def loader_of(files, folder, tier):
    disk = {"cache_dir": folder / "cache"} if tier == "disk" else {}
    dataset = gpuload.CacheDataset(files, scan_recipe(), progress=False, **TIERS[tier], **disk)
    return gpuload.DataLoader(dataset, 2, shuffle=True, seed=0)


@pytest.mark.parametrize("tier", TIERS)
def test_a_slow_consumer_on_its_own_stream_that_keeps_some_batches(tmp_path, tier):
    files = write_scans(tmp_path, 8)
    calm = loader_of(files, tmp_path, "vram")
    wanted = [batch["image"] for _ in range(20) for batch in calm]
    loader, seen, busy = loader_of(files, tmp_path, tier), [], torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            for batch in loader:
                busy @ busy  # the host runs far ahead of this
                seen.append(batch["image"] if len(seen) % 3 else batch["image"].clone())
    torch.cuda.synchronize()
    assert_identical(seen, wanted)


def test_batches_from_vram_never_synchronise(tmp_path):
    batches = iter(gpuload.DataLoader(loader_of(write_scans(tmp_path, 8), tmp_path, "vram").dataset, 2))
    next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")
