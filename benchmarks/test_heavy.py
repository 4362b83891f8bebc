"""nnU-Net's default 3D augmentation, in milliseconds per batch, beside batchgeneratorsv2 and MONAI."""

import math
from contextlib import closing

import numpy as np
import pytest
import torch

import gpuload
from benchmarks.machine import CORES, DEVICE, ON_GPU
from benchmarks.recipes import BOTH, MODES
from benchmarks.scoreboard import Beats, Row
from benchmarks.timing import long_epochs

SCAN, PATCH, BATCH_SIZE = (240, 224, 208), (128,) * 3, 2
LOADED = (205,) * 3  # what nnU-Net cuts for this patch, so that a rotation finds voxels
ROTATION = math.radians(30)

ROW = Row("heavy, VRAM", "ms", (Beats("batchgeneratorsv2", 150),) if ON_GPU else (Beats("MONAI", 10),))


@pytest.fixture(scope="module")
def scans(size):
    rng, distinct = np.random.default_rng(0), []
    for _ in range(2 if size == "small" else 16):
        label = np.zeros((1, *SCAN), np.int16)
        label[0, 60:150, 70:160, 50:140], label[0, 90:120, 100:130, 80:110] = 1, 2
        distinct.append({"image": rng.standard_normal(label.shape, np.float32) + label, "label": label})
    return distinct


def check(batch):
    assert all(batch[key].shape == (BATCH_SIZE, 1, *PATCH) and batch[key].dtype == torch.float32 for key in BOTH)
    assert batch["image"].device.type == DEVICE.type and batch["image"].isfinite().all()


def test_gpuload(scans, stopwatch):
    T = gpuload.transforms
    recipe = T.Compose([T.RandSpatialCropd(BOTH, LOADED), T.nnunet_augmentation(PATCH)])
    dataset = gpuload.CacheDataset(scans, recipe, progress=False, device=DEVICE, vram_budget="8GB", host_budget=0)
    with closing(gpuload.DataLoader(dataset, seed=0, **long_epochs(scans, BATCH_SIZE))) as loader:
        check(next(iter(loader)))
        stopwatch.per_batch([ROW], "gpuload", loader)
        assert not loader.plan.fallbacks


class Peer(torch.utils.data.Dataset):
    """Cuts the larger patch out of a scan in memory, and augments a copy of it."""

    def __init__(self, scans, augment):
        self.scans, self.augment = scans, augment

    def __getitem__(self, index):
        starts = [int(torch.randint(length - edge + 1, ())) for length, edge in zip(SCAN, LOADED, strict=True)]
        window = (..., *(slice(start, start + edge) for start, edge in zip(starts, LOADED, strict=True)))
        result = self.augment({key: torch.from_numpy(self.scans[index][key][window].copy()) for key in BOTH})
        return {key: torch.as_tensor(result[key]).as_subclass(torch.Tensor).float() for key in BOTH}


class InWorkers:
    def __init__(self, scans, augment):
        options = {"num_workers": CORES, "persistent_workers": True, "pin_memory": ON_GPU}
        self.loader = torch.utils.data.DataLoader(Peer(scans, augment), **long_epochs(scans, BATCH_SIZE), **options)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return ({key: batch[key].to(DEVICE, non_blocking=True) for key in BOTH} for batch in self.loader)


def time_peer(name, scans, augment, stopwatch):
    loader = InWorkers(scans, augment)
    check(next(iter(loader)))
    stopwatch.per_batch([ROW], f"{name}: {CORES} workers", loader)


def test_batchgeneratorsv2(scans, stopwatch):
    """The arguments are those of nnUNetTrainer.get_training_transforms in nnU-Net 2.8."""
    pytest.importorskip("batchgeneratorsv2")
    from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
    from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    rotation = {"p_rotation": 0.2, "rotation": (-ROTATION, ROTATION)}
    scaling = {"p_scaling": 0.2, "scaling": (0.7, 1.4), "p_synchronize_scaling_across_axes": 1}
    sometimes = [
        (GaussianNoiseTransform((0, 0.1), synchronize_channels=True), 0.1),
        (GaussianBlurTransform((0.5, 1.0), p_per_channel=0.5, benchmark=True), 0.2),
        (MultiplicativeBrightnessTransform(BGContrast((0.75, 1.25)), False), 0.15),
        (ContrastTransform(BGContrast((0.75, 1.25)), True, False), 0.15),
        (SimulateLowResolutionTransform((0.5, 1), False, True, None, p_per_channel=0.5), 0.25),
        (GammaTransform(BGContrast((0.7, 1.5)), 1, False, 1, 1), 0.1),
        (GammaTransform(BGContrast((0.7, 1.5)), 0, False, 1, 1), 0.3),
    ]
    steps = ComposeTransforms(
        [
            SpatialTransform(PATCH, 0, False, **rotation, **scaling, bg_style_seg_sampling=False),
            *(RandomTransform(step, chance) for step, chance in sometimes),
            MirrorTransform((0, 1, 2)),
        ]
    )

    def augment(sample):
        result = steps(image=sample["image"], segmentation=sample["label"])
        return {"image": result["image"], "label": result["segmentation"]}

    time_peer("batchgeneratorsv2", scans, augment, stopwatch)


def test_monai(scans, stopwatch):
    """Its nearest steps, as often. A patch that is not warped is only cut, which RandAffined would not do by itself."""
    monai = pytest.importorskip("monai")
    T = monai.transforms
    ranges = {"rotate_range": (ROTATION,) * 3, "scale_range": [(-0.3, 0.4)] * 3}
    warp = T.RandAffined(BOTH, PATCH, 1.0, **ranges, mode=MODES, padding_mode="zeros", cache_grid=True)
    steps = T.Compose(
        [
            T.OneOf([warp, T.CenterSpatialCropd(BOTH, PATCH)], (0.36, 0.64)),
            T.RandGaussianNoised("image", 0.1, std=0.1),
            T.RandGaussianSmoothd("image", *[(0.5, 1.0)] * 3, prob=0.1),
            T.RandScaleIntensityd("image", 0.25, 0.15),
            T.RandScaleIntensityFixedMeand("image", 0.25, preserve_range=True, prob=0.15),
            T.RandSimulateLowResolutiond("image", 0.125, "nearest-exact", "trilinear"),
            T.RandAdjustContrastd("image", 0.1, (0.7, 1.5), invert_image=True, retain_stats=True),
            T.RandAdjustContrastd("image", 0.3, (0.7, 1.5), retain_stats=True),
            *(T.RandFlipd(BOTH, 0.5, axis) for axis in range(3)),
        ]
    )

    def augment(sample):
        monai.data.set_track_meta(False)  # in the worker alone
        return steps.set_random_state(int(torch.randint(2**31, ())))(sample)

    time_peer("MONAI", scans, augment, stopwatch)
