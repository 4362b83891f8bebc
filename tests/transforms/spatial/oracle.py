"""MONAI as the oracle for spatial transforms. A `build` takes either library's transforms and makes one."""

import monai.transforms
import numpy as np
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.transform import Rotation

import gpuload
from tests.support import apply, assert_same, draws, meta_tensor, numpy, volume

T, M = gpuload.transforms, monai.transforms

BOTH = ("image", "label")
OBLIQUE = np.array([[0.1, -1.4, 0.2, 7], [0.9, 0.1, 0.0, -3], [-0.1, 0.2, 2.1, 11], [0, 0, 0, 1]])

# Both sides round positions to float32, about 2e-6 of a voxel in these sizes, and noise changes by its whole range
# from one voxel to the next, on each of three axes.
WARP_ROUNDING = 2e-5
SUM_ROUNDING = 1e-6


def sizes(ndim, least=1, most=11):
    return st.tuples(*[st.integers(least, most)] * ndim)


def reals(low, high, count):
    return st.tuples(*[st.integers(round(100 * low), round(100 * high)).map(lambda n: n / 100)] * count)


def images(ndim, least=1, dtype=np.float32):
    """Noise with one to three channels."""
    shapes = st.tuples(st.integers(1, 3), sizes(ndim, least))
    return shapes.map(lambda shape: volume((shape[0], *shape[1]), dtype=dtype))


@st.composite
def affines(draw, ndim):
    """Rotated, mirrored, sheared and shifted."""
    rng, affine = np.random.default_rng(draw(st.integers(0, 1000))), np.eye(4)
    angles = rng.uniform(-3, 3, 3) * [ndim == 3, ndim == 3, 1] * draw(st.booleans())
    linear = Rotation.from_euler("xyz", angles).as_matrix()[:ndim, :ndim]
    linear = linear + np.triu(rng.uniform(-0.1, 0.1, (ndim, ndim)), 1) * draw(st.booleans())
    affine[:ndim, :ndim] = linear[:, rng.permutation(ndim)] * rng.choice([-1, 1], ndim) * rng.uniform(0.6, 2, ndim)
    affine[:ndim, 3] = rng.uniform(-50, 50, ndim)
    return affine


def assert_same_image(ours, theirs, rounding=0.0, affine=None):
    assert_same(ours, theirs, rounding)
    np.testing.assert_allclose(ours.affine if affine is None else affine, theirs.affine, atol=1e-4)


def assert_same_but_for_ties(ours, theirs, input_affine):
    """Halfway between two voxels, rounding decides which is the nearest."""
    ndim = theirs.ndim - 1
    voxel_map = np.linalg.solve(input_affine, numpy(theirs.affine))
    indices = np.indices(theirs.shape[1:]).reshape(ndim, -1)
    positions = voxel_map[:ndim, :ndim] @ indices + voxel_map[:ndim, 3:]
    clear = (np.abs(positions % 1 - 0.5) > 1e-4).all(axis=0).reshape(theirs.shape[1:])
    assert ours.shape == theirs.shape
    assert_same(numpy(ours)[:, clear], numpy(theirs)[:, clear])


def matches_monai(build, array, device, rounding=0.0, affine=OBLIQUE):
    ours, theirs = apply(build(T), meta_tensor(array, affine), device), build(M)(meta_tensor(array, affine))
    if rounding == "ties":
        assert_same_but_for_ties(ours, theirs, affine)
    else:
        assert_same_image(ours, theirs, rounding)


def drawn_rows(transform, array, device, count, seed=0):
    """Each row of a planned batch: its values, its affine and its last record."""
    batch = draws(transform, meta_tensor(array, OBLIQUE), device, count, seed)
    return [(row, meta.affine, meta.records[-1]) for row, meta in zip(batch, gpuload.metadata(batch), strict=True)]


def replays_in_monai(transform, fixed, array, device, rounding=0.0, count=8):
    """`fixed` makes MONAI's transform from a record's details. Some rows must be drawn, and some skipped."""
    rows = drawn_rows(transform, array, device, count)
    assert {record.applied for _, _, record in rows} == {True, False}
    for values, affine, record in rows:
        image = meta_tensor(array, OBLIQUE)
        assert_same_image(values, fixed(**record.details)(image) if record.applied else image, rounding, affine)


def assert_uniform(values, low, high):
    assert low <= np.min(values) and np.max(values) <= high
    assert stats.kstest(values, "uniform", (low, high - low)).pvalue > 1e-3


def assert_shares(values, expected):
    """`expected` gives the relative chance of each value that may occur."""
    values, chances = list(values), np.array(list(expected.values()), float)
    counts = [values.count(value) for value in expected]
    assert sum(counts) == len(values), set(values) - set(expected)
    assert len(counts) == 1 or stats.chisquare(counts, chances / chances.sum() * len(values)).pvalue > 1e-3


def numbered(shape):
    """Each voxel holds its flat index, and a half so that the cache keeps it as float32."""
    return np.arange(np.prod(shape), dtype=np.float32).reshape(1, *shape) + 0.5


def starts_of(crops, shape):
    """Where crops of `numbered(shape)` begin."""
    first = np.array([numpy(crop).flat[0] for crop in crops], int)
    return list(zip(*(axis.tolist() for axis in np.unravel_index(first, shape)), strict=True))
