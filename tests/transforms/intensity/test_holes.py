from collections import Counter

import monai.transforms as M
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import ndimage, stats

from gpuload import DataError
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, numpy, volume
from tests.transforms.values import assert_alike, assert_replayed, assert_uniform, drawn, images, seeds, shapes

BOXES = {"holes": 1, "max_holes": 4, "spatial_size": 2, "max_spatial_size": 5}


def boxes(count, start, size):
    pairs = zip(start[:count], size[:count], strict=True)
    return [(slice(None), *(slice(a, a + n) for a, n in zip(*pair, strict=True))) for pair in pairs]


def covered(shape, details):
    mask = np.zeros(shape, bool)
    for box in boxes(**details):
        mask[box] = True
    return mask


def numbered(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + np.float32(0.5)


@given(images(), st.booleans(), seeds)
@example(volume((1, 2, 300)), True, 0)
def test_dropout_with_a_fixed_value(device, image, inside, seed):
    def replay(**details):
        theirs = M.RandCoarseDropout(1, 1, inside, -7.5, prob=1)
        theirs.randomize(image.shape[1:])
        theirs.hole_coords = boxes(**details)
        return theirs(image.copy(), randomize=False)

    step = T.RandCoarseDropout(dropout_holes=inside, fill_value=-7.5, prob=0.7, **BOXES)
    assert_replayed(step, image, device, replay, seed, rounding=0)


@pytest.mark.parametrize(("inside", "fill"), [(True, None), (False, None), (False, (5, 9))])
def test_dropout_fills_with_even_noise(device, inside, fill):
    image = volume((2, 20, 21, 22)) ** 3
    for row, record in drawn(T.RandCoarseDropout(3, (9, -1, 7), inside, fill, prob=1), image, device, 2):
        filled = covered(image.shape, record.details) == inside
        assert_same(row[~filled], image[~filled])
        assert_uniform(row[filled], *fill or (image.min(), image.max()))


def test_boxes_are_distributed_as_monais():
    image, options = volume((1, 12, 4, 9)), {**BOXES, "prob": 1}
    theirs = M.RandCoarseDropout(**options).set_random_state(0)
    expected = [theirs.randomize(image.shape[1:]) or theirs.hole_coords for _ in range(1500)]
    found = [boxes(**record.details) for _, record in drawn(T.RandCoarseDropout(**options), image, "cpu", 1500)]
    assert_alike([*map(len, found)], [*map(len, expected)])
    for axis in (1, 2, 3):
        for measure in (lambda s: s.start, lambda s: s.stop, lambda s: s.stop - s.start):
            assert_alike(*([measure(box[axis]) for row in rows for box in row] for rows in (found, expected)))


def test_keys_share_the_boxes_but_not_the_noise(device):
    image = volume((1, 12, 13))
    for step in (T.RandCoarseDropoutd(["a", "b"], 1, 6, prob=1), T.RandCoarseShuffled(["a", "b"], 1, 6, prob=1)):
        a, b = map(numpy, apply(step, {"a": image, "b": image}, device).values())
        assert ndimage.find_objects((a != image) * 1) == ndimage.find_objects((b != image) * 1)
        assert (a != b).sum() > 30


@given(shapes(longest=14), seeds)
@example((1, 2, 600), 0)
def test_shuffling_keeps_each_voxel_within_its_cluster_of_boxes(device, shape, seed):
    image = numbered(shape)
    for row, record in drawn(T.RandCoarseShuffle(prob=0.7, **BOXES), image, device, seed=seed):
        mask = covered(shape, record.details) & record.applied
        assert_same(row[~mask], image[~mask])
        clusters, count = ndimage.label(mask[0])
        for cluster in range(1, count + 1):
            assert_same(np.sort(row[:, clusters == cluster]), image[:, clusters == cluster])


@pytest.mark.parametrize("size", [(1, 2), (1, 3), (2, 2), (5, 1)])
def test_every_order_of_a_small_box_is_as_likely(size):
    batch = numpy(draws(T.RandCoarseShuffle(1, size, prob=1), numbered((2, *size)), "cpu", 3000))
    for channel in range(2):
        orders = Counter(map(bytes, batch[:, channel]))
        assert len(orders) == np.prod(range(1, np.prod(size) + 1))
        assert stats.chisquare([*orders.values()]).pvalue > 1e-3


def test_a_large_box_keeps_no_trace_of_its_order(device):
    image = numbered((2, 19, 23, 29))
    first, second = numpy(apply(T.RandCoarseShuffle(1, -1, prob=1), image, device)).reshape(2, -1)
    assert_same(np.sort(first), image[0].ravel())
    for other in (image[0].ravel(), np.roll(first, 1), np.roll(first, 29), second):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04


def test_overlapping_boxes_mix_as_monais_do():
    image, options = numbered((1, 1, 12)), {"holes": 4, "spatial_size": (1, 5), "prob": 1}
    theirs = M.RandCoarseShuffle(**options).set_random_state(0)
    expected = np.array([numpy(theirs(image.copy())) for _ in range(1500)])
    found = numpy(draws(T.RandCoarseShuffle(**options), image, "cpu", 1500))
    for place in (0, 3, 6):
        assert_alike(found[..., place], expected[..., place])


def test_sizes_that_contradict_each_other_are_named():
    with pytest.raises(DataError, match=r"spatial_size \[8, 4\] exceeds max_spatial_size \[5, 5\]"):
        T.RandCoarseShuffle(1, (-1, 4), max_spatial_size=5, prob=1)(volume((1, 8, 8)))
