"""Every format, damaged in the same ways: a DataError that names the file, and no large allocation."""

import gzip
import io
import re
import struct
import tracemalloc
import zipfile
import zlib

import imagecodecs
import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.io import decoded_size_hint, read, source_files
from tests.io.writers import OBLIQUE, dicom_slice, noise, save_dicom, write_itk, write_nifti

VOXELS = noise((32, 48, 4))
PIXELS = noise((64, 48), np.uint8)
WRITERS = {
    "a.nii": lambda path: write_nifti(path, VOXELS),
    "a.nii.gz": lambda path: write_nifti(path, VOXELS),
    "a.mgz": lambda path: nibabel.save(nibabel.MGHImage(VOXELS, OBLIQUE), path),
    "a.nrrd": lambda path: write_itk(path, VOXELS),
    "packed.nrrd": lambda path: write_itk(path, VOXELS, compress=True),
    "a.mha": lambda path: write_itk(path, VOXELS),
    "packed.mha": lambda path: write_itk(path, VOXELS, compress=True),
    "a.npy": lambda path: np.save(path, VOXELS),
    "a.npz": lambda path: np.savez(path, VOXELS),
    "a.dcm": lambda path: save_dicom(path, dicom_slice(PIXELS)),
    "deflated.dcm": lambda path: save_dicom(path, dicom_slice(PIXELS), uid.DeflatedExplicitVRLittleEndian),
    "jpeg.dcm": lambda path: save_dicom(
        path, dicom_slice(PIXELS), uid.JPEGBaseline8Bit, [imagecodecs.jpeg8_encode(PIXELS)]
    ),
    **{f"a.{suffix}": Image.fromarray(PIXELS).save for suffix in ("png", "jpg", "tif", "bmp")},
}
WITH_CHECKSUM = ["a.nii.gz", "a.mgz", "packed.nrrd", "packed.mha", "a.npz", "a.png"]
# The libraries warn about some damage before they fail on it.
pytestmark = pytest.mark.filterwarnings("ignore")


def sound_bytes(path):
    WRITERS[path.name](path)
    read(path)
    return path.read_bytes()


def assert_refused(path, cause="", kind=None):
    with pytest.raises(DataError, match=f"{re.escape(str(path))}: .*{cause}") as refusal:
        read(path)
    assert kind in (None, refusal.type), refusal.value
    assert decoded_size_hint(path) >= 0
    assert source_files(path) == [path]


@pytest.mark.parametrize("name", WRITERS)
def test_missing_empty_foreign_and_truncated(tmp_path, name):
    path = tmp_path / name
    assert_refused(path, "no such file", DamagedFileError)
    sound = sound_bytes(path)
    path.write_bytes(b"")
    assert_refused(path, "empty", DamagedFileError)
    path.write_bytes(b"<html>Please sign in</html>\n" * 50)
    assert_refused(path)
    for kept in (3, 30, 200, len(sound) // 2, len(sound) - 100):
        path.write_bytes(sound[:kept])
        # Too little of a header is left to tell a cut file from one of another format.
        assert_refused(path, kind=DamagedFileError if kept > 200 else None)


@pytest.mark.parametrize("name", WITH_CHECKSUM)
def test_flipped_bit_among_the_voxels(tmp_path, name):
    sound = sound_bytes(tmp_path / name)
    for position in np.linspace(0.3 * len(sound), 0.95 * len(sound), 20, dtype=int):
        damaged = bytearray(sound)
        damaged[position] ^= 1
        (tmp_path / name).write_bytes(damaged)
        assert_refused(tmp_path / name, kind=DamagedFileError)


@pytest.mark.parametrize("name", WRITERS)
def test_scrambled_header_raises_nothing_but_data_errors(tmp_path, name):
    sound, generator = sound_bytes(tmp_path / name), np.random.default_rng(0)
    refused = 0
    for _ in range(50):
        damaged = np.frombuffer(sound, np.uint8).copy()
        damaged[generator.integers(0, 400, 8)] = generator.choice([0, 255, ord("9"), ord("-")], 8)
        (tmp_path / name).write_bytes(damaged)
        try:
            read(tmp_path / name)
        except DataError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", WRITERS)
def test_the_size_limit_is_a_setting(tmp_path, monkeypatch, name):
    sound_bytes(tmp_path / name)
    monkeypatch.setenv("GPULOAD_MAX_IMAGE_SIZE", "2KB")
    assert_refused(tmp_path / name, "over the limit.*GPULOAD_MAX_IMAGE_SIZE", DataError)


def claim(name, sound, side):
    """The file `sound` with a header that claims `side` voxels on each of its first two axes."""
    if name == "a.nii":
        return sound[:42] + struct.pack("<2h", side, side) + sound[46:]
    if name == "a.nii.gz":
        # Enough real data that deflate's best ratio alone cannot expose the claim.
        return gzip.compress(claim("a.nii", gzip.decompress(sound), side) + np.random.default_rng(0).bytes(2**20), 1)
    if name.endswith((".nrrd", ".mha")):
        return sound.replace(b"32 48 4", b"%d %d 4" % (side, side))
    file = io.BytesIO()
    if name == "a.npy":
        np.lib.format.write_array_header_1_0(file, {"descr": "<i2", "fortran_order": False, "shape": (side, side, 4)})
    elif name == "a.npz":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a.npy", claim("a.npy", sound, side))
    elif name == "a.png":
        header = b"IHDR" + struct.pack(">2I", side, side) + sound[24:29]
        return sound[:12] + header + struct.pack(">I", zlib.crc32(header)) + sound[33:]
    elif name == "a.jpg":
        start = sound.index(b"\xff\xc0") + 5
        return sound[:start] + struct.pack(">2H", side, side) + sound[start + 4 :]
    elif name == "a.bmp":
        return sound[:18] + struct.pack("<2I", side, side) + sound[26:]
    else:
        save_dicom(file, dicom_slice(PIXELS, Rows=side, Columns=side))
    return file.getvalue()


@pytest.mark.parametrize("side", [9_000, 32_767])
@pytest.mark.parametrize(
    "name", [name for name in WRITERS if name not in ("a.mgz", "deflated.dcm", "jpeg.dcm", "a.tif")]
)
def test_header_that_claims_more_than_the_file_holds(tmp_path, name, side):
    path = tmp_path / name
    path.write_bytes(claim(name, sound_bytes(path), side))
    tracemalloc.start()
    try:
        assert_refused(path, "the header describes", DamagedFileError if side == 9_000 else None)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


def test_deflated_dicom_is_measured_before_it_is_inflated(tmp_path):
    dataset = dicom_slice(np.zeros((6000, 6000), np.uint8), Rows=8, Columns=8)
    assert_refused(save_dicom(tmp_path / "a.dcm", dataset, uid.DeflatedExplicitVRLittleEndian), "far more data")


@pytest.mark.parametrize(("source", "cause"), [([], "empty"), (None, "NoneType"), ([["a.nii"]], "list")])
def test_what_is_not_a_path(source, cause):
    with pytest.raises(DataError, match=cause):
        read(source)


def test_unknown_format_lists_the_known_ones(tmp_path):
    (tmp_path / "a.vtk").write_text("vtk")
    assert_refused(tmp_path / "a.vtk", r"unknown format.*\.nii\.gz", DataError)
