"""Several spatial steps in a row: fused, one by one, and lazily merged."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuload
from tests.support import apply, assert_identical, assert_same, draws, meta_tensor, numpy, volume
from tests.transforms.spatial.oracle import BOTH, OBLIQUE, WARP_ROUNDING, M, T, assert_same_image, matches_monai

STEPS = [
    T.Flip(1),
    T.Rotate90(1, (0, 2)),
    T.CenterSpatialCrop((6, 5, 7)),
    T.BorderPad((1, 2, 0)),
    T.SpatialPad(9, mode="reflect"),
    T.Rotate((0.3, -0.2, 0.1), padding_mode="zeros"),
    T.Zoom(0.8),
    T.Resize((7, 9, 6), mode="trilinear"),
]


@settings(max_examples=8)
@given(st.lists(st.sampled_from(STEPS), min_size=3, max_size=5))
def test_fused_equals_one_by_one(device, steps):
    separate = image = meta_tensor(volume((2, 8, 7, 9)), OBLIQUE)
    for step in steps:
        separate = step(separate)
    fused = apply(T.Compose(steps), image, device)
    assert_same(fused, separate)
    np.testing.assert_allclose(fused.affine, separate.affine, atol=1e-9)


def picture_steps(keys="image"):
    return [T.RandRotated(keys, math.pi / 12, prob=0.5), T.RandFlipd(keys, 0.5, 0), T.RandZoomd(keys, 0.5, 0.7, 1.3)]


def launches_of(steps, item, **options):
    """Of one batch, by counting the calls of its kernels."""
    dataset = gpuload.CacheDataset([item], T.Compose(steps, **options), progress=False, device="cpu")
    dataset.cache.fill()
    device, calls = gpuload.backend.get_device("cpu"), []
    built = device.kernel

    def counting(variant):
        return lambda table, extent, *rest: (calls.append(extent[0]), built(variant)(table, extent, *rest))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "kernel", counting)
        next(iter(gpuload.DataLoader(dataset, batch_size=64, sampler=[0] * 64, seed=0)))
    return calls


def test_the_picture_recipe_replays_in_monai(device):
    image = meta_tensor(volume((1, 16, 13)))
    batch = draws(T.Compose(picture_steps()), {"image": image}, device, 40)["image"]
    seen = set()
    for values, meta in zip(batch, gpuload.metadata(batch), strict=True):
        rotate, _, zoom = records = meta.records[-3:]
        steps = M.Rotate(rotate.details["angle"]), M.Flip(0), M.Zoom(zoom.details["zoom"][0])
        expected = M.Compose([step for step, record in zip(steps, records, strict=True) if record.applied])(image)
        assert_same_image(values, expected, WARP_ROUNDING, meta.affine)
        seen.add(tuple(record.applied for record in records))
    assert len(seen) == 8


def test_steps_that_change_the_grid_work_on_only_some_rows(device):
    image = meta_tensor(volume((1, 9, 7)), OBLIQUE)
    branches = [
        lambda T: T.Compose([T.Resize((5, 4)), T.SpatialPad((9, 7), mode="edge")]),
        lambda T: T.Compose([T.Rotate90(), T.ResizeWithPadOrCrop((9, 7))]),
        lambda T: T.Zoom(0.7, padding_mode="constant"),
    ]
    expected = [build(M)(image) for build in branches]
    batch, seen = draws(T.OneOf([build(T) for build in branches]), image, device, 12), set()
    for values, meta in zip(batch, gpuload.metadata(batch), strict=True):
        [branch] = {record.position[2] for record in meta.records if record.applied}
        assert_same_image(values, expected[branch], WARP_ROUNDING, meta.affine)
        seen.add(branch)
    assert len(seen) == 3


def test_only_the_rows_that_drew_a_second_warp_take_a_second_pass():
    item = {"image": volume((1, 16, 13))}
    first, last = launches_of(picture_steps(), item)
    assert 16 < first < 48 and last == 64
    assert launches_of(picture_steps(), item, lazy=True) == [64]
    assert launches_of([T.Rand3DElasticd("image", (1, 2), (1, 2), prob=0.0)], {"image": volume((2, 4, 4, 4))}) == [64]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_row_does_not_depend_on_its_batch(device, lazy):
    recipe = T.Compose([*picture_steps(), T.SpatialPadd("image", 2), T.RandRotated("image", 1, prob=0.5)], lazy=lazy)
    dataset = gpuload.CacheDataset([{"image": volume((1, 16, 13))}], recipe, progress=False, device=device)

    def rows(size):
        loader = gpuload.DataLoader(dataset, batch_size=size, sampler=[0] * 12, seed=0)
        return [row for batch in loader for row in batch["image"]]

    assert_identical(rows(1), rows(12))


def test_lazy_steps_become_monais_one_resample(device):
    def build(T):
        steps = [
            T.Spacing((1.1, 1.3, 1.7)),
            T.Flip(0),
            T.Rotate((0.3, -0.2, 0.1)),
            T.CenterSpatialCrop((7, 6, 5)),
            T.Resize((9, 5, 8), mode="trilinear"),
        ]
        return T.Compose(steps, lazy=True)

    matches_monai(build, volume((2, 12, 10, 9)), device, WARP_ROUNDING)


def test_lazy_rotations_that_cancel_do_not_blur():
    image, there_and_back = volume((1, 12, 11)), [T.Rotate(0.4), T.Rotate(-0.4)]
    assert_same(T.Compose(there_and_back, lazy=True)(image), image, WARP_ROUNDING)
    assert np.abs(numpy(T.Compose(there_and_back)(image)) - image).max() > 0.5
    own_flags = T.Compose([T.Rotate(0.4, lazy=True), T.Rotate(-0.4, lazy=True)], lazy=None)
    assert_same(own_flags(image), image, WARP_ROUNDING)


def test_each_lazy_row_reads_where_its_affine_says(device):
    """An image of positions shows where each voxel came from, whichever of the steps the row drew."""
    ramps = np.indices((16, 13), np.float32) + 0.5
    batch = draws(T.Compose(picture_steps(), lazy=True), {"image": ramps}, device, 40)["image"]
    indices = np.array([*np.indices((16, 13)), np.zeros((16, 13)), np.ones((16, 13))])
    positions = np.einsum("rij,jxy->rixy", numpy(batch.affine)[:, :2], indices)
    np.testing.assert_allclose(numpy(batch) - 0.5, positions.clip(0, np.reshape([15, 12], (2, 1, 1))), atol=1e-5)


@pytest.mark.parametrize(
    "later",
    [
        [T.Zoomd(BOTH, 0.7, mode=("area", "nearest"))],
        [T.RandShiftIntensityd("image", (1, 1), prob=1.0), T.Rotated(BOTH, -0.6)],
    ],
    ids=["area", "a step on one key"],
)
def test_keys_merge_together_or_not_at_all(later):
    item, steps = dict.fromkeys(BOTH, volume((1, 12, 11))), [T.Rotated(BOTH, 0.6), *later]
    assert_identical(T.Compose(steps, lazy=True)(item), T.Compose(steps)(item))


@pytest.mark.parametrize("lazy", [False, True])
def test_image_and_label_stay_aligned(device, lazy):
    """The image is a ramp and the label its steps, so they may differ by the reach of each nearest voxel."""
    ramp = np.indices((24, 21), np.float32)[:1]
    steps = [*picture_steps(BOTH)[:2], T.RandZoomd(BOTH, 0.5, 0.7, 1.3, ("bilinear", "nearest-exact"))]
    batch = draws(T.Compose(steps, lazy=lazy), {"image": ramp + 0.25, "label": ramp}, device, 24)
    assert_same(batch["label"], batch["label"].round())
    apart = numpy(batch["image"] - 0.25 - batch["label"])
    assert np.abs(apart).max() <= (0.5 if lazy else 0.5 + 0.5 * math.sqrt(2)) + 1e-5
    np.testing.assert_array_equal(batch["image"].affine, batch["label"].affine)


def test_a_lazy_spacing_that_changes_nothing_does_not_depend_on_other_samples():
    images = [meta_tensor(volume((1, 12, 11)), np.diag([spacing, 1, 1, 1.0])) for spacing in (1, 1.3)]
    recipe = T.Compose([T.Spacing(1.0), T.CenterSpatialCrop(6), T.Rotate(0.4)], lazy=True)
    assert_identical(recipe(images), [recipe(image) for image in images])
