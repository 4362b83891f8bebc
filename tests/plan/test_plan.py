import pytest

import gpuload
from gpuload import transforms as T
from gpuload.backend import get_device
from tests.support import scan_head, write_scans

BOTH = ("image", "label")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), 4)


def loader_of(files, tail, device="cpu"):
    dataset = gpuload.CacheDataset(
        files, T.Compose(scan_head(T) + tail), progress=False, device=device, vram_budget="1GB"
    )
    return gpuload.DataLoader(dataset, 2, seed=0)


def crop():
    return T.RandCropByPosNegLabeld(BOTH, "label", 8, num_samples=2)


def warp(prob=1.0):
    return T.RandAffined(BOTH, prob=prob, rotate_range=(0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    ("tail", "launches"),
    [
        ([crop(), T.RandFlipd(BOTH, 0.5, 0), T.RandRotate90d(BOTH, 0.5)], 1),
        (
            [
                crop(),
                T.RandFlipd(BOTH, 0.5),
                warp(),
                T.RandScaleIntensityd("image", 0.1, 1),
                T.RandGaussianNoised("image", 0.5),
            ],
            1,
        ),
        (
            [
                T.RandSpatialCropd(BOTH, 8),
                T.NormalizeIntensityd("image", nonzero=True),
                T.RandShiftIntensityd("image", 0.1),
            ],
            3,
        ),
        ([warp(), crop()], 5),
    ],
)
def test_the_plan_counts_the_launches_that_a_batch_makes(files, device, monkeypatch, tail, launches):
    loader = loader_of(files, tail, device)
    assert (loader.plan.launches, loader.plan.fallbacks) == (launches, [])
    made = []
    backend = get_device(device)
    real = backend.kernel
    monkeypatch.setattr(backend, "kernel", lambda variant: lambda *given: (made.append(variant), real(variant)(*given)))
    running = iter(loader)
    next(running)
    made.clear()
    next(running)
    assert len(made) == launches


def test_a_step_that_no_row_drew_launches_nothing(files, monkeypatch):
    loader = loader_of(
        files, [T.RandSpatialCropd(BOTH, 8), T.OneOf([T.RandFlipd(BOTH), T.NormalizeIntensityd("image")], (1, 0))]
    )
    loader.cache.fill()
    made = []
    backend = get_device("cpu")
    real = backend.kernel
    monkeypatch.setattr(backend, "kernel", lambda variant: lambda *given: (made.append(variant), real(variant)(*given)))
    assert len(list(loader)) == len(made) == 2


def test_the_printed_plan_shows_stages_fusion_and_the_cache(files, device):
    loader = loader_of(files, [crop(), warp()], device)
    lines = [" ".join(line.split()) for line in str(loader.plan).splitlines()]
    where = "gpu" if get_device(device).is_gpu else "cpu"
    order = [
        "cpu decode LoadImaged",
        f"{where} index the labels RandCropByPosNegLabeld",
        "cache: vram (953.7 MiB), then host (half of the free RAM), then recomputed",
        "tail, for each batch, 1 launch",
        f"{where} write (fused) RandCropByPosNegLabeld + RandAffined",
    ]
    assert [line for line in lines if line in order] == order
    assert loader.cache.stats().decoded == 0


def test_a_pass_that_repeats_is_printed_once(files):
    recipe = T.Compose([T.LoadImaged(BOTH, ensure_channel_first=True), T.Zoomd(BOTH, 1.2)])
    lines = str(gpuload.CacheDataset(files, recipe, progress=False, device="cpu").plan).splitlines()
    stores = [" ".join(line.split()) for line in lines if "store" in line]
    assert stores == ["cpu store (fused) LoadImaged + Zoomd x2"]


def test_own_steps_of_the_head_are_printed_where_they_run(files):
    @gpuload.deterministic
    def mine(sample):
        return sample

    recipe = T.Compose([T.LoadImaged(BOTH, ensure_channel_first=True), T.Flipd(BOTH), mine, T.SpatialPadd(BOTH, 32)])
    text = str(gpuload.CacheDataset(files, recipe, progress=False, device="cpu").plan)
    assert text.rindex("Flipd") < text.index("mine") < text.index("SpatialPadd")


def test_the_plan_points_out_read_backs_own_steps_and_blended_labels(files):
    def mine(sample):
        return sample | {"image": sample["image"].cumsum(1)}

    assert (
        "read back"
        in str(loader_of(files, [T.RandFlipd(BOTH), T.CropForegroundd(BOTH, "image")]).plan).split("tail")[1]
    )
    plan = loader_of(files, [mine, crop()]).plan
    [fallback] = plan.fallbacks
    assert fallback.startswith("mine: your own step, called once for each sample") and "cumsum" in fallback
    assert plan.launches is None
    assert "mine ends caching" in str(plan)
    blending = loader_of(files, [T.RandAffined(BOTH, prob=1, mode="bilinear")]).plan
    assert blending.remarks == ["RandAffined: mode='bilinear' blends the classes of 'label'"]
