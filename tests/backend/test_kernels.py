"""The main kernels give the host's values on the GPU. `make gpu-check` also runs these under compute-sanitizer."""

import pytest

import gpuload
from gpuload import transforms as T
from tests.backend.loading import BOTH, TIERS
from tests.support import assert_same, scan_head, scan_recipe

pytestmark = pytest.mark.cuda

# The two targets add up a reduction in different orders.
ROUNDING = 1e-5


def filtering_recipe():
    head = [T.CropForegroundd(BOTH, "label", margin=3), T.ScaleIntensityRangePercentilesd("image", 1, 99, 0, 1)]
    tail = [T.RandGaussianSmoothd("image", prob=1), T.Resized(BOTH, (9, 7, 11), mode=("trilinear", "nearest"))]
    return T.Compose([*scan_head(T)[:2], *head, *tail])


@pytest.mark.parametrize("tier", ["vram", "host"])
@pytest.mark.parametrize("recipe", [scan_recipe, filtering_recipe])
def test_the_gpu_gives_the_hosts_batches(files, recipe, tier):
    def batches(device, **budgets):
        dataset = gpuload.CacheDataset(files[:4], recipe(), progress=False, device=device, **budgets)
        return list(gpuload.DataLoader(dataset, 2, shuffle=True, seed=0))

    for ours, wanted in zip(batches("cuda", **TIERS[tier]), batches("cpu"), strict=True):
        assert ours["image"].is_cuda
        assert_same(ours["image"], wanted["image"], ROUNDING)
        assert_same(ours["label"], wanted["label"])
