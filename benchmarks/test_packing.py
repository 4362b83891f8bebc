"""What packing saves and what it costs: sizes of real and BraTS-like scans, and times beside plain samples."""

from contextlib import closing
from pathlib import Path

import pytest

import gpuload
from benchmarks import recipes, synthetic
from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.recipes import BOTH
from benchmarks.scoreboard import LIMIT, OURS, AtMost, NearLimit, Row
from benchmarks.workloads import CT, CT_AUGMENT, CT_CROP, MRI, MRI_CROP
from gpuload import transforms as T

REAL_CTS = Path(__file__).resolve().parents[2] / "shared" / "data" / "ct"

_LOAD, _WINDOW, _RESAMPLE = recipes.ct_head(T)[:2], recipes.ct_head(T)[2], recipes.ct_head(T)[-1]
_WINDOWED = [*_LOAD, T.Orientationd(BOTH, "RAS"), _WINDOW]
_CROP = T.RandCropByPosNegLabeld(BOTH, "label", 16, image_key="image")
_NORMALISE = T.NormalizeIntensityd("image", nonzero=True, channel_wise=True)


def real_ct(image: str, label: str) -> list[dict]:
    if not REAL_CTS.is_dir():
        pytest.skip("the real files in ../shared are not here")
    return [{"image": str(REAL_CTS / image), "label": str(REAL_CTS / label)}]


def _nifti() -> list[dict]:
    return real_ct("example_ct.nii.gz", "example_ct_mask.nii.gz")


def _dicom() -> list[dict]:
    return real_ct("example_ct_dicom", "example_ct_dicom_mask.nii.gz")


# The files, the recipe and the most megabytes for a sample with its label and its crop index.
SIZES = {
    "BraTS-like": (lambda: synthetic.rough_mri_scans(1), recipes.mri_head(T), 14),
    "BraTS-like, normalised": (lambda: synthetic.rough_mri_scans(1), [*recipes.mri_head(T), _NORMALISE], 14),
    "NIfTI CT, windowed": (_nifti, [*_WINDOWED, _CROP], 2.9),
    "DICOM CT, windowed": (_dicom, [*_WINDOWED, _CROP], 6.5),
    "DICOM CT, resampled": (_dicom, [*_WINDOWED, _RESAMPLE, _CROP], 4.8),
}


def filled(files, recipe, budget) -> gpuload.CacheDataset:
    dataset = gpuload.CacheDataset(files, recipe, progress=False, device=DEVICE, vram_budget=budget, host_budget=0)
    dataset.cache.fill()
    assert dataset.cache.stats().vram_items == len(files)
    return dataset


def tight_budget(files, recipe) -> int:
    """Too little for the plain samples, which makes the cache pack them."""
    return filled(files, recipe, "8GB").cache.stats().vram_bytes * 3 // 4


@pytest.mark.parametrize("name", SIZES)
def test_size(name, scoreboard):
    make, recipe, most = SIZES[name]
    files, row = make(), Row(f"held for one sample: {name}", "MB", (AtMost(most),))
    for contender, budget in ("plain", "8GB"), (OURS, tight_budget(files, recipe)):
        scoreboard.record(row, contender, filled(files, recipe, budget).cache.stats().vram_bytes / 1e6)


def _files(data, size) -> list[dict]:
    return synthetic.rough_mri_scans(getattr(data, size)) if data is MRI else data.files(size)


@pytest.mark.parametrize("form", ["plain", "packed"])
@pytest.mark.parametrize("workload", [CT_CROP, CT_AUGMENT, MRI_CROP], ids=lambda workload: workload.name)
def test_batch(workload, form, size, stopwatch):
    files, recipe = _files(workload.data, size), workload.recipe(T)
    dataset = filled(files, recipe, "8GB" if form == "plain" else tight_budget(files, recipe))
    row = Row(f"{workload.name}, packed", "ms", (NearLimit(1.5 if ON_GPU else 2),))
    with closing(gpuload.DataLoader(dataset, workload.batch_size, shuffle=True, seed=0)) as loader:
        workload.check(next(iter(loader)))
        stopwatch.per_batch([row], f"{LIMIT}: plain" if form == "plain" else OURS, loader)


@pytest.mark.parametrize("form", ["plain", "packed"])
@pytest.mark.parametrize("data", [CT, MRI], ids=lambda data: data.name)
def test_fill(data, form, size, stopwatch):
    files, recipe = _files(data, size), data.head(T)
    tight = tight_budget(files, recipe)
    filled(files, recipe, tight)  # builds the kernels that pack
    row = Row(f"fill, {data.name}, packed", "s", (NearLimit(1.2),))
    contender, budget = (f"{LIMIT}: plain", "8GB") if form == "plain" else (OURS, tight)
    stopwatch.per_call([row], contender, lambda: filled(files, recipe, budget), rounds=3)
