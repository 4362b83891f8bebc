"""Seconds from an empty cache to a full one, beside MONAI and bare decoding; and the memory that it then holds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from isal import isal_zlib
from PIL import Image

import gpuload
import gpuload.transforms
from benchmarks import monai_peer
from benchmarks.machine import CORES, DEVICE, ON_GPU
from benchmarks.recipes import BOTH
from benchmarks.scoreboard import NearLimit, Row
from benchmarks.workloads import CT, CT_CROP, JPEGS, MRI_CROP, PICTURES, TIERS

HELD = Row("VRAM held, ct-crop", "MiB", (NearLimit(1.05),))
GZIP_WINDOW = 31


@pytest.fixture(scope="module", params=[CT_CROP, MRI_CROP, PICTURES], ids=lambda workload: workload.data.name.lower())
def workload(request):
    return request.param


@pytest.fixture(scope="module")
def files(workload, size):
    files = workload.data.files(size)
    for path in paths_in(files, workload):  # every contender starts with the files in the page cache
        with open(path, "rb") as file:
            file.read()
    return files


def paths_in(files, workload):
    return [sample[key] for sample in files for key in workload.data.file_keys]


def filled(workload, files):
    recipe = workload.recipe(gpuload.transforms)
    dataset = gpuload.CacheDataset(files, recipe, progress=False, device=DEVICE, **TIERS["VRAM"])
    dataset.cache.fill()
    return dataset


def test_gpuload(workload, files, stopwatch):
    assert filled(workload, files[:2]).cache.stats().decoded == 2
    stopwatch.per_call([workload.data.fill_row()], "gpuload", lambda: filled(workload, files), rounds=3)


@pytest.mark.parametrize("setting", ["CacheDataset", "on GPU"] if ON_GPU else ["CacheDataset"])
def test_monai(workload, files, setting, stopwatch):
    def fill(files):
        return monai_peer.fill(workload.data, files, on_gpu=setting == "on GPU")

    fill(files[:1])
    stopwatch.per_call([workload.data.fill_row()], f"MONAI: {setting}", lambda: fill(files))


def inflate(path):
    """In pieces that stay in the processor's cache, so that not even memory is allocated."""
    stream = isal_zlib.decompressobj(GZIP_WINDOW)
    with open(path, "rb") as file:
        while packed := stream.unconsumed_tail or file.read(1 << 16):
            stream.decompress(packed, 1 << 20)


def decode_jpeg(path):
    with Image.open(path) as picture:
        picture.load()


def test_decoding_limit(workload, files, stopwatch):
    paths, rows = paths_in(files, workload), [workload.data.fill_row()]
    if workload.data is JPEGS:  # on one thread: such small files only contend for the interpreter's lock
        stopwatch.per_call(rows, "limit: Pillow", lambda: list(map(decode_jpeg, paths)), rounds=3)
    else:
        with ThreadPoolExecutor(CORES) as pool:
            stopwatch.per_call(rows, "limit: inflate", lambda: list(pool.map(inflate, paths)), rounds=3)


def test_memory_held(size, scoreboard):
    samples = monai_peer.head_outputs(CT, size)
    scoreboard.record(HELD, "MONAI", sum(sample[key].nbytes for sample in samples for key in BOTH) / 2**20)
    scoreboard.record(HELD, "limit: 5 B a voxel", 5 * sum(sample["image"].numel() for sample in samples) / 2**20)
    scoreboard.record(HELD, "gpuload", filled(CT_CROP, CT.files(size)).cache.stats().vram_bytes / 2**20)
