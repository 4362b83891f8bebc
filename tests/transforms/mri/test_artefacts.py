"""The MRI transforms that MONAI lacks, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.interpolate import NdBSpline
from scipy.spatial.transform import Rotation

import gpuload
from gpuload import transforms as T
from gpuload.transforms.mri import bspline
from tests.support import apply, assert_same, draws, meta_tensor, numpy, volume
from tests.transforms.values import assert_uniform, drawn, parameters

SPACING = np.array([1.0, 1.5, 2.5])
SHAPES = [(2, 14, 11, 9), (1, 13, 10)]


def scan(shape):
    array = ndimage.gaussian_filter(volume(shape), (0, *[1] * (len(shape) - 1)))
    return array, meta_tensor(array, np.diag([*SPACING, 1]))


def read(channel, positions):
    """Linear interpolation, with the least value beyond the faces of the edge voxels."""
    inside = np.all([(p >= -0.5) & (p < n - 0.5) for p, n in zip(positions, channel.shape, strict=True)], axis=0)
    return np.where(inside, ndimage.map_coordinates(channel, positions, order=1, mode="nearest"), channel.min())


def centred_spectrum(array):
    return np.fft.fftshift(np.fft.fftn(array))


def from_spectrum(spectrum):
    return np.fft.ifftn(np.fft.ifftshift(spectrum)).real.astype(np.float32)


def assert_replayed(step, shape, device, replay):
    array, image = scan(shape)
    rows = drawn(step, image, device)
    assert {record.applied for _, record in rows} == {True, False}
    for row, record in rows:
        expected = np.stack([replay(channel, **record.details) for channel in array]) if record.applied else array
        assert_same(row, expected, 1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_motion(device, shape):
    def replay(channel, degrees, translation, times):
        ndim, size = channel.ndim, np.array(channel.shape)
        millimetres = (np.indices(size).T - (size - 1) / 2) * SPACING[:ndim]
        spectra = [centred_spectrum(channel)]
        for angles, shift in zip(degrees, translation, strict=True):
            turn = Rotation.from_euler("XYZ", [0, 0, *angles][-3:], degrees=True).as_matrix()[:ndim, :ndim]
            moved = (millimetres @ turn.T + shift) / SPACING[:ndim] + (size - 1) / 2
            spectra.append(centred_spectrum(read(channel, moved.T)))
        middle = np.searchsorted(times, 0.5)
        spectra[0], spectra[middle] = spectra[middle], spectra[0]
        edges = [0, *(size[-1] * np.array(times)).astype(int), size[-1]]
        return from_spectrum(np.concatenate([s[..., edges[n] : edges[n + 1]] for n, s in enumerate(spectra)], axis=-1))

    assert_replayed(T.RandMotion(0.6, translation=3, num_movements=3), shape, device, replay)


@pytest.mark.parametrize("shape", SHAPES)
def test_ghosting(device, shape):
    def replay(channel, axis, num_ghosts, intensity):
        planes = np.arange(length := channel.shape[axis])
        damped = (planes % num_ghosts == 0) & (abs(planes - length // 2) > 0.2 * length / 2)
        spectrum = centred_spectrum(channel)
        np.moveaxis(spectrum, axis, 0)[damped] *= 1 - intensity
        return from_spectrum(spectrum)

    assert_replayed(T.RandGhosting(0.6, (2, 4), spared=0.2), shape, device, replay)


@pytest.mark.parametrize("shape", SHAPES)
def test_anisotropy(device, shape):
    def replay(channel, axis, downsampling):
        length = channel.shape[axis]
        count = int(length / downsampling)
        kept = (length - 1) / 2 + (np.arange(count) - (count - 1) / 2) * downsampling

        def thick(line):
            return np.interp(np.arange(length), kept, line[np.floor(kept + 0.5).astype(int)])

        return np.apply_along_axis(thick, axis, channel).astype(np.float32)

    assert_replayed(T.RandAnisotropy(0.6), shape, device, replay)


@pytest.mark.parametrize("shape", SHAPES)
def test_b_spline_deformation(device, shape, monkeypatch):
    seen, control_points = [], bspline.control_points
    monkeypatch.setattr(bspline, "control_points", lambda *given: seen.append(control_points(*given)) or seen[-1])
    (array, image), ndim = scan(shape), len(shape) - 1
    counts = (6, 7, 5)[:ndim]
    rows = drawn(T.RandBSplineDeformation(0.6, counts, 4, locked_borders=1), image, device)
    bent = [row for row, record in rows if record.applied]
    knots = tuple((np.arange(c + 4) - 3) * n / (c - 3) - 0.5 for c, n in zip(counts, shape[1:], strict=True))
    grid = np.moveaxis(np.indices(shape[1:]), 0, -1)
    assert 0 < len(bent) < len(rows)
    for row, points in zip(bent, np.moveaxis(seen[-1], -1, 0), strict=True):
        assert not any(np.take(points, (0, -1), axis).any() for axis in range(ndim))
        assert 3 < np.abs(points).max() <= 4
        positions = np.moveaxis(grid + NdBSpline(knots, points, 3)(grid) / SPACING[:ndim], -1, 0)
        assert_same(row, np.stack([read(channel, positions) for channel in array]), 1e-5)


def test_a_label_bends_with_its_image_and_keeps_its_classes():
    label = (np.indices((1, 20, 18, 16)) // 6).sum(axis=0).astype(np.uint8) * 2
    step = T.RandBSplineDeformationd(("image", "label"), 1, max_displacement=5)
    batch = draws(step, {"image": label.astype(np.float32), "label": label}, "cpu", 2)
    images, labels = numpy(batch["image"]), numpy(batch["label"])
    assert set(np.unique(labels)) <= set(np.unique(label))
    assert (labels != label).mean() > 0.02
    assert np.abs(images - labels).max() <= 3
    assert np.array_equal(labels[(whole := images % 2 == 0)], images[whole])


def test_draws_cover_their_ranges():
    assert_uniform(parameters(T.RandMotion(1, degrees=(2, 5)), "degrees", count=200)[1], 2, 5)
    assert_uniform(parameters(T.RandMotion(1), "translation", count=200)[1], -10, 10)
    assert_uniform(parameters(T.RandAnisotropy(1), "downsampling", count=200)[1], 1.5, 5)
    assert set(parameters(T.RandGhosting(1, axes=(0, -1)), "axis", count=200)[1]) == {0, 2}
    assert set(parameters(T.RandGhosting(1), "num_ghosts", count=200)[1]) == set(range(4, 11))


@pytest.mark.parametrize("nonzero", [False, True])
def test_standardised_scans_share_their_percentiles(device, nonzero):
    scans = [volume((2, 20, 21, 22), seed) ** power * 40 for seed, power in enumerate((1, 2, 3))]
    for image in scans:
        image[:, :3] *= not nonzero
    landmarks = T.StandardizeHistogram.fit(scans, nonzero)
    assert (landmarks[0], landmarks[-1]) == pytest.approx((0, 100))
    for image in scans:
        result = numpy(apply(T.StandardizeHistogram(landmarks, nonzero), image, device))
        found = np.percentile(result[image != 0], (1, *range(10, 100, 10), 99))
        np.testing.assert_allclose(found, landmarks, atol=0.01)


def test_an_empty_scan_is_not_standardised():
    empty = np.zeros((1, 4, 4, 4), np.float32)
    assert_same(apply(T.StandardizeHistogram(range(11), nonzero=True), empty, "cpu"), empty)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: T.RandMotion(num_movements=0), "at least 1"),
        (lambda: T.RandGhosting(spared=2), "from 0 to 1"),
        (lambda: T.RandAnisotropy(downsampling=(0.5, 2)), "at least 1"),
        (lambda: T.RandAnisotropy(1, axes=2)(volume((1, 8, 8))), "2 spatial axes"),
        (lambda: T.RandBSplineDeformation(num_control_points=4), "at least 5"),
        (lambda: T.RandBSplineDeformation(mode="bicubic"), "mode must be"),
        (lambda: T.StandardizeHistogram([1, 2, 3]), "11 numbers"),
        (lambda: T.StandardizeHistogram.fit([np.ones((4, 4))]), "image 0"),
    ],
)
def test_what_would_not_work_is_refused(build, cause):
    with pytest.raises((ValueError, gpuload.DataError), match=cause):
        build()
