"""Subjects for the tests of TorchIO's adapter, and a way to run translated steps on them."""

import numpy as np
import torch
import torchio as tio
from scipy import ndimage
from scipy.spatial.transform import Rotation

import gpuload
from gpuload.interop.torchio.subjects import Load, as_item, images_of
from gpuload.interop.torchio.translate import Translator
from tests.support import numpy

SPACING = (0.93, 1.31, 2.17)


def oblique(seed=0, spacing=SPACING):
    """An affine that is turned any way, and mirrored for odd seeds."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(random_state=seed).as_matrix() * spacing * (1, 1, (-1) ** seed)
    affine[:3, 3] = np.random.default_rng(seed).uniform(-15, 15, 3)
    return affine


def phantom(seed=0, shape=(21, 18, 15), affine=None, dtype=np.float32, channels=2):
    """A subject in memory. Its label is not named as one, since only the class counts."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(channels, *shape)), (0, 1.5, 1.5, 1.5))
    smooth /= smooth.std()
    affine = oblique(seed) if affine is None else affine
    return tio.Subject(
        t1=tio.ScalarImage(tensor=(300 * smooth + 200).astype(dtype), affine=affine),
        parts=tio.LabelMap(tensor=np.digitize(smooth[:1], (0, 0.7, 1.4)).astype(np.uint8), affine=affine),
        age=40 + seed,
    )


def translated_draws(transform, subject, device="cpu", count=1, seed=0):
    """For each of `count` draws, every image's voxels, affine and last record."""
    recipe = gpuload.transforms.Compose([Load(), Translator([subject]).step(transform)])
    dataset = gpuload.CacheDataset([as_item(subject)], recipe, progress=False, device=device)
    loader = gpuload.DataLoader(dataset, count, sampler=[0] * count, seed=seed, meta=True, collate_fn=list)
    assert not loader.plan.fallbacks
    rows = []
    for item in next(iter(loader)):
        metas = {name: gpuload.metadata(item[name]) for name in images_of(subject)}
        rows.append({k: (numpy(item[k]), meta.affine, (None, *meta.records)[-1]) for k, meta in metas.items()})
    return rows


def assert_same_subject(row, theirs, rounding=2e-6, strays=0.0, has_ties=False):
    """All but the share `strays` of the voxels agree, up to `rounding` times the largest value.

    The middle plane of a resampled image may lie exactly between two planes of the input. On an oblique grid, ITK's
    choice between them hangs on its rounding errors, so with `has_ties` the middle planes are left out.
    """
    assert row.keys() == images_of(theirs).keys()
    for name, (voxels, affine, _) in row.items():
        expected = theirs[name].numpy()
        assert (voxels.shape, voxels.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(affine, theirs[name].affine, atol=1e-9)
        apart = np.abs(voxels.astype(np.float64) - expected)
        for axis, length in enumerate(apart.shape[1:], 1):
            apart = np.delete(apart, length // 2, axis) if has_ties and length % 2 else apart
        assert (~(apart <= rounding * np.abs(expected).max())).mean() <= strays, f"{name} is up to {apart.max()} apart"


def as_floats(subject, names):
    for name in names:
        subject[name].set_data(subject[name].data.to(torch.float32))
    return subject
