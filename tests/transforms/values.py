"""What the tests of intensity and utility transforms share."""

import monai.transforms as M
import numpy as np
import torch
from hypothesis import strategies as st
from scipy import stats

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, numpy, volume

# A few roundings of float32, as a share of the largest value.
ROUNDING = 2e-6

seeds = st.integers(0, 2**16)


def shapes(channels=(1, 3), longest=9, ndim=(2, 3)):
    spatial = st.lists(st.integers(1, longest), min_size=ndim[0], max_size=ndim[1])
    return st.builds(lambda count, sizes: (count, *sizes), st.integers(*channels), spatial)


def images(dtype=np.float32, **bounds):
    return st.builds(volume, shapes(**bounds), seeds, st.just(dtype))


def by_monai(name, image, *arguments, **named):
    return getattr(M, name)(*arguments, **named)(torch.from_numpy(image.copy()))


def assert_as_monai(name, image, device, *arguments, rounding=ROUNDING, **named):
    ours = apply(getattr(T, name)(*arguments, **named), image, device)
    assert_same(ours, by_monai(name, image, *arguments, **named), rounding)


def drawn(transform, image, device, count=6, seed=0):
    """For each of `count` planned draws, the result and the last record."""
    batch = draws(transform, image, device, count, seed)
    return [(row, meta.records[-1]) for row, meta in zip(numpy(batch), gpuload.metadata(batch), strict=True)]


def assert_replayed(transform, image, device, replay, seed=0, rounding=ROUNDING):
    """`replay` gives MONAI's result for a record's details. A row that lost the coin must be untouched."""
    for row, record in drawn(transform, image, device, seed=seed):
        if record.applied:
            assert_same(row, replay(**record.details), rounding)
        else:
            assert_same(row, image.astype(row.dtype))


def parameters(transform, name, device="cpu", shape=(2, 3, 3, 3), count=1500):
    """The share of rows that a step was applied to, and its draws of `name` in those."""
    records = [record for _, record in drawn(transform, volume(shape), device, count)]
    values = np.array([record.details[name] for record in records if record.applied])
    return len(values) / count, values


def assert_uniform(values, low, high):
    assert low <= np.min(values) and np.max(values) <= high
    assert stats.kstest(np.ravel(values), "uniform", (low, high - low)).pvalue > 1e-3


def assert_alike(ours, theirs):
    assert stats.ks_2samp(np.ravel(ours), np.ravel(theirs)).pvalue > 1e-3
