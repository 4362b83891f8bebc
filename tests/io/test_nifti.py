import gzip
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

from gpuload.core.errors import DataError
from gpuload.io import decode, decoded_size_hint, is_image_path, read, source_files
from gpuload.io.reading import doubts
from tests.io.writers import OBLIQUE, noise, write_nifti

VOXELS = noise((5, 6, 7))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_voxels_keep_their_type_in_native_order(tmp_path, dtype, order, kind):
    header = kind.header_class(endianness=order)
    nibabel.save(kind(VOXELS.astype(dtype), OBLIQUE, header, dtype=dtype), tmp_path / "a.nii.gz")
    image = decode(tmp_path / "a.nii.gz")
    assert_array_equal(image.voxels, VOXELS.astype(dtype)[None], strict=True)
    assert image.voxels.flags.writeable
    assert_allclose(image.affine, OBLIQUE, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("members.nii.gz", lambda data: b"".join(map(gzip.compress, [data[:100], data[100:500], data[500:]]))),
        ("padded.nii.gz", lambda data: gzip.compress(data) + bytes(512)),
        ("plain.nii.gz", bytes),
        ("packed.nii", gzip.compress),
        ("UPPER.NII.GZ", gzip.compress),
        ("肝脏 scan 1.v2.nii.gz", gzip.compress),
    ],
)
def test_packing_and_naming_change_nothing(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(write_nifti(tmp_path / "a.nii", VOXELS).read_bytes()))
    assert is_image_path(tmp_path / name)
    assert_array_equal(read(tmp_path / name).array[0], VOXELS)


def test_large_volume_in_several_members_grows_its_buffer(tmp_path):
    voxels = np.repeat(noise((1, 300, 300)), 200, axis=0)
    data = write_nifti(tmp_path / "a.nii", voxels).read_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(data[:-1000], 1) + gzip.compress(data[-1000:]))
    assert np.array_equal(read(tmp_path / "a.nii.gz").array[0], voxels)


def test_no_flipped_byte_gives_a_wrong_voxel(tmp_path):
    sound = write_nifti(tmp_path / "a.nii.gz", VOXELS).read_bytes()
    for position in range(10, len(sound)):  # the ten bytes of gzip's header hold no voxels
        (tmp_path / "b.nii.gz").write_bytes(sound[:position] + bytes([sound[position] ^ 0xFF]) + sound[position + 1 :])
        with pytest.raises(DataError, match=r"b\.nii\.gz"):
            read(tmp_path / "b.nii.gz")


@pytest.mark.parametrize("name", ["a.hdr", "a.img", "a.hdr.gz", "a.img.gz"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Pair, nibabel.Nifti2Pair, nibabel.Spm2AnalyzeImage])
def test_pairs_open_by_either_half(tmp_path, name, kind):
    path = write_nifti(tmp_path / name, VOXELS, kind=kind)
    assert_array_equal(read(path).array[0], VOXELS)
    assert_allclose(read(path).affine, OBLIQUE, atol=1e-5)
    assert set(source_files(path)) == set(tmp_path.iterdir())


def test_half_a_pair_names_the_other_half(tmp_path):
    write_nifti(tmp_path / "a.hdr", VOXELS, kind=nibabel.Nifti1Pair)
    (tmp_path / "a.img").unlink()
    with pytest.raises(DataError, match=r"a\.img is not beside it"):
        read(tmp_path / "a.hdr")


@pytest.mark.parametrize(("sform_code", "qform_code", "winner"), [(1, 1, "s"), (1, 0, "s"), (0, 1, "q"), (0, 0, None)])
def test_a_form_whose_code_is_zero_is_never_used(tmp_path, sform_code, qform_code, winner):
    forms = {"s": OBLIQUE + np.eye(4, k=1) * [[0.01], [0], [0], [0]], "q": np.diag([2.0, 3, 4, 1])}
    image = nibabel.Nifti1Image(VOXELS, None)
    image.header.set_sform(forms["s"], sform_code)
    image.header.set_qform(forms["q"], qform_code)
    nibabel.save(image, tmp_path / "a.nii")
    centred = [[-2, 0, 0, 4], [0, 3, 0, -7.5], [0, 0, 4, -12], [0, 0, 0, 1]]
    assert_allclose(read(tmp_path / "a.nii").affine, forms.get(winner, centred), atol=1e-6)


@pytest.mark.parametrize(("row", "cause"), [([0, 0, 0, 0], "singular"), ([np.nan, 0, 0, 0], "NaN")])
def test_unusable_sform_is_refused(tmp_path, row, cause):
    image = nibabel.Nifti1Image(VOXELS, None)
    image.header.set_sform(np.eye(4), 1)
    image.header["srow_x"] = row
    nibabel.save(image, tmp_path / "a.nii")
    with pytest.raises(DataError, match=cause):
        read(tmp_path / "a.nii")


def test_scaling_is_left_to_the_caller_of_decode(tmp_path):
    path = write_nifti(tmp_path / "a.nii", VOXELS, scaling=(0.25, -10))
    stored = decode(path)
    assert (stored.voxels.dtype, stored.slope, stored.intercept, stored.whole) == (np.int16, 0.25, -10, False)
    assert_array_equal(read(path).array[0], (VOXELS * 0.25 - 10).astype(np.float32), strict=True)
    assert decoded_size_hint(path) == VOXELS.nbytes


@pytest.mark.parametrize(
    ("code", "dtype", "slope"), [(1, "u1", 0.99998), (255, "u1", 0.99998 / 255), (32767, "i2", 2**-15)]
)
def test_mask_scaled_to_nearly_one_is_exactly_one(tmp_path, code, dtype, slope):
    mask = np.zeros((128, 128, 80), dtype)
    mask[77, 3, 78] = code  # a single voxel, which no sample would find
    path = write_nifti(tmp_path / "a.nii", mask, scaling=(slope, 0))
    assert decode(path).whole
    assert np.array_equal(read(path).array[0], mask > 0)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
@pytest.mark.parametrize("classes", [2, 5, 14, 118])
def test_labels_that_nibabel_stretched_come_back_whole(tmp_path, dtype, classes):
    labels = noise((20, 20, 20), np.float64, high=classes)
    nibabel.save(nibabel.Nifti1Image(labels, OBLIQUE, dtype=dtype), tmp_path / "a.nii")
    assert nibabel.load(tmp_path / "a.nii").dataobj.slope != 1
    assert_array_equal(read(tmp_path / "a.nii").array[0], labels)


@pytest.mark.parametrize(
    ("codes", "slope"), [([0, 128, 255], 1 / 255), ([0, 254, 255], 1 / 255), ([0, 3, 9], 1e-6), ([0, 2], 0.45)]
)
def test_fractions_are_not_rounded(tmp_path, codes, slope):
    stored = np.zeros((128, 128, 80), np.uint8)
    stored[5, : len(codes), 79] = codes
    path = write_nifti(tmp_path / "a.nii", stored, scaling=(slope, 0))
    assert not decode(path).whole
    assert_allclose(read(path).array[0, 5, : len(codes), 79], np.multiply(codes, slope), rtol=1e-6)


def test_axes_past_the_third_fold_into_channels(tmp_path):
    voxels = noise((4, 5, 6, 2, 3))
    array = read(write_nifti(tmp_path / "a.nii", voxels)).array
    assert_array_equal(array, [voxels[..., time, component] for component in range(3) for time in range(2)])


@pytest.mark.parametrize("shape", [(4, 5, 6), (4, 5, 6, 2)])
def test_colours_become_channels(tmp_path, shape):
    colours = noise((*shape, 3), np.uint8)
    packed = colours.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0]
    array = read(write_nifti(tmp_path / "a.nii", packed)).array
    assert_array_equal(array, np.moveaxis(colours.reshape(4, 5, 6, -1), -1, 0))


def test_complex_voxels_are_refused(tmp_path):
    with pytest.raises(DataError, match="complex"):
        read(write_nifti(tmp_path / "a.nii", VOXELS.astype(np.complex64)))


def test_list_of_files_becomes_channels_each_with_its_own_scaling(tmp_path):
    plain = write_nifti(tmp_path / "a.nii", VOXELS)
    scaled = write_nifti(tmp_path / "b.nii.gz", VOXELS.astype(np.uint8), scaling=(0.5, 1))
    assert_array_equal(read([plain, scaled]).array, [VOXELS, VOXELS * 0.5 + 1])
    assert decode((plain, plain)).channel_axis == "first"
    assert decode((plain, plain)).voxels.dtype == np.int16


def test_channels_must_share_a_grid_to_a_tenth_of_a_voxel(tmp_path):
    def moved(voxels):
        return write_nifti(tmp_path / "moved.nii", VOXELS, OBLIQUE @ nibabel.affines.from_matvec(np.eye(3), voxels))

    first = write_nifti(tmp_path / "a.nii", VOXELS)
    assert len(read([first, moved([0, 0.05, 0])]).array) == 2
    with pytest.raises(DataError, match=r"moved\.nii.*0\.2 voxels off the grid.*a\.nii"):
        read([first, moved([0, 0.2, 0])])
    with pytest.raises(DataError, match=r"\(5, 6, 3\).*\(5, 6, 7\)"):
        read([first, write_nifti(tmp_path / "b.nii", VOXELS[..., :3])])


def test_threads_do_not_disturb_each_other(tmp_path):
    volumes = [noise((40, 40, 40), seed=seed) for seed in range(8)]
    paths = [write_nifti(tmp_path / f"{number}.nii.gz", volume) for number, volume in enumerate(volumes)]
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal([image.array[0] for image in pool.map(read, paths * 4)], volumes * 4)


@pytest.mark.parametrize("shape", [(5, 6, 7), (5, 6, 7, 2)])
def test_an_sform_that_contradicts_qform_and_pixdim_gives_way(tmp_path, shape):
    def saved(sform, qform_code=1, **fields):
        image = nibabel.Nifti1Image(noise(shape), None)
        image.header.set_qform(qform, qform_code)
        image.header.set_sform(sform, 2)
        for name, value in fields.items():
            image.header[name] = value
        nibabel.save(image, tmp_path / "a.nii.gz")
        return tmp_path / "a.nii.gz"

    qform, unit_steps = np.diag([-1.3, -1.3, 10, 1]), np.diag([-1, -1, 1, 1])
    path = saved(unit_steps)
    assert_allclose(read(path).affine, qform, atol=1e-6)
    assert_allclose(sitk.ReadImage(path).GetSpacing()[:3], [1.3, 1.3, 10], atol=1e-6)
    assert "1 x 1 x 1, but its qform and pixdim have 1.3 x 1.3 x 10" in doubts(path)[0].cause

    tilted = qform + np.outer([0, 3, 0, 0], [0, 0, 1, 0])
    for sform, options in [(unit_steps, {"qform_code": 0}), (tilted, {}), (qform[[1, 0, 2, 3]], {})]:
        assert_allclose(read(saved(sform, **options)).affine, sform, atol=1e-6)
        assert not doubts(path)
    assert_allclose(read(saved(qform, pixdim=np.zeros(8))).affine, qform, atol=1e-6)
    assert "microns" in doubts(saved(qform, xyzt_units=3 + 8))[0].cause
