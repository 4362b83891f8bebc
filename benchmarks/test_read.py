"""Reading one image of each format, beside MONAI's LoadImage with the reader that it picks for the format.

Both sides return float32 values, channel first. MONAI needs `pip install itk` for MHA, and prefers it for DICOM.
"""

import functools
import importlib.util

import imagecodecs
import nibabel
import numpy as np
import pytest
from monai.transforms import LoadImage
from PIL import Image
from pydicom import uid

from benchmarks.scoreboard import Beats, Row
from benchmarks.timing import Calls
from gpuload.io import read
from tests.io.writers import write_itk, write_nifti, write_series

AFFINE = np.diag([-0.8, -0.8, 2.5, 1])
HAS_ITK = importlib.util.find_spec("itk") is not None


@functools.cache
def ct():
    """512 x 512 x 64: a noisy body in air, which compresses about as well as a real scan."""
    x, y = np.ogrid[-1:1:512j, -1:1:512j]
    body = (x**2 + 1.6 * y**2 < 0.8)[..., None]
    tissue = np.random.default_rng(0).normal(1040, 25, (512, 512, 64))
    return np.asfortranarray(np.where(body, tissue, 0).astype(np.int16))


def picture(path, side, dtype=np.uint8):
    tiled = np.tile(ct()[..., 0], (2, 2))[:: 1024 // side, :: 1024 // side]
    Image.fromarray((tiled // 5 if dtype == np.uint8 else tiled).astype(dtype)).save(path)


def series(path, slices=64, **options):
    write_series(path, ct()[..., :slices].view(np.uint16), AFFINE, RescaleSlope=1, RescaleIntercept=-1024, **options)


WRITERS = {
    "ct.nii.gz": lambda path: write_nifti(path, ct(), AFFINE),
    "ct.nii": lambda path: write_nifti(path, ct(), AFFINE),
    "ct.mgz": lambda path: nibabel.save(nibabel.MGHImage(ct(), AFFINE), path),
    "dicom": series,
    "dicom-jpeg-lossless": functools.partial(
        series,
        syntax=uid.JPEGLosslessSV1,
        encode=functools.partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=16),
    ),
    "dicom-jpeg2000": functools.partial(
        series,
        slices=16,
        syntax=uid.JPEG2000Lossless,
        encode=functools.partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True),
    ),
    "ct.nrrd": lambda path: write_itk(path, ct(), AFFINE, compress=True),
    "ct.mha": lambda path: write_itk(path, ct(), AFFINE, compress=True),
    "ct.npy": lambda path: np.save(path, ct()),
    "ct.npz": lambda path: np.savez_compressed(path, ct()),
    "64.jpg": lambda path: picture(path, 64),
    "1024.jpg": lambda path: picture(path, 1024),
    "1024.png": lambda path: picture(path, 1024, np.uint16),
    "1024.tif": lambda path: picture(path, 1024, np.uint16),
    "1024.bmp": lambda path: picture(path, 1024),
}


@pytest.fixture(scope="module", params=WRITERS)
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("read") / request.param
    WRITERS[request.param](path)
    return path


def read_float32(path):
    return read(path).array.astype(np.float32, copy=False)


def row(path):
    return Row(f"read {path.name}", "ms", (Beats("MONAI", 2 if path.name.startswith(("ct.nii.gz", "dicom")) else 1),))


def test_gpuload(stopwatch, path):
    stopwatch.per_batch([row(path)], "gpuload", Calls(lambda: read_float32(path)))


def test_monai(stopwatch, path):
    if not HAS_ITK and path.name in ("ct.mha", "dicom-jpeg-lossless"):
        pytest.skip("MONAI reads this with itk, which is not installed")
    # Left to itself, LoadImage tries other readers on these first, and fails or loses time.
    reader = {".mgz": "NibabelReader", ".tif": "PILReader"}.get(path.suffix)
    load = LoadImage(reader, ensure_channel_first=True)
    np.testing.assert_array_equal(load(path).numpy(), read_float32(path))
    stopwatch.per_batch([row(path)], "MONAI", Calls(lambda: load(path)))
