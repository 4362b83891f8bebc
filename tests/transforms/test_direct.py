"""A transform called on its own runs a plan that it keeps. That must never show in what it gives."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpuload
import gpuload.transforms as T
from gpuload.primitives import pointwise, replay
from gpuload.transforms.base import ArrayTransform
from tests.support import assert_identical, assert_same, meta_tensor, volume

BOTH = ("image", "label")
PLACES = ["cpu", *["cuda"] * torch.cuda.is_available()]
RECIPES = {
    "fixed": [T.Flipd(BOTH, 0), T.NormalizeIntensityd("image"), T.SpatialPadd(BOTH, 12)],
    "geometry": [T.Orientationd(BOTH, "RAS"), T.Spacingd(BOTH, (1.5, 1.5, 1.5))],
    "random": [T.RandRotate90d(BOTH, 0.5), T.RandZoomd(BOTH, 0.5), T.RandGaussianNoised("image", 0.5)],
    "crops": [T.RandSpatialCropSamplesd(BOTH, 4, 3), T.RandFlipd(BOTH, 0.5)],
    "copies": [T.CopyItemsd("label", names="copy"), T.RandFlipd("image", 0.5)],
}


@pytest.fixture
def plans(monkeypatch):
    """Those that were made."""
    made = []

    class Counted(replay._Plan):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    monkeypatch.setattr(replay, "_Plan", Counted)
    return made


def traced(transform, item):
    """A list of two is traced afresh, and its first item gets the seed that a lone one would."""
    state = torch.get_rng_state()
    results = transform([item, item])
    torch.set_rng_state(state)
    return results[: len(results) // 2]


def scan(seed, place="cpu", spacing=1.0):
    affine = np.diag([-spacing, 1.2, 0.9, 1])
    images = {key: meta_tensor(volume((1, 9, 8, 7), seed + i), affine).to(place) for i, key in enumerate(BOTH)}
    return {"id": seed, **images, "notes": [seed]}


def assert_alike(first, second):
    assert_identical(first, second)
    for key, image in first.items():
        if type(image) is torch.Tensor:
            assert torch.equal(image.affine, second[key].affine)
            np.testing.assert_equal(gpuload.metadata(image), gpuload.metadata(second[key]))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", RECIPES)
def test_a_plan_gives_what_a_trace_gives(name, place, plans):
    recipe = T.Compose(RECIPES[name])
    torch.manual_seed(0)
    for seed in range(24):
        item = scan(seed, place)
        expected, result = traced(recipe, item), recipe(item)
        for ours, theirs in zip(result if name == "crops" else [result], expected, strict=True):
            assert_alike(ours, theirs)
            assert ours["notes"] is not item["notes"]
    assert 1 <= len(plans) <= 2


def test_a_chain_of_calls_keeps_the_geometry_and_shares_the_generator(plans):
    chain = [
        T.RandRotated(BOTH, 0.4, prob=0.7),
        T.RandFlipd(BOTH, 0.5, 1),
        T.RandAffined(BOTH, prob=1, shear_range=0.2),
    ]
    torch.manual_seed(1)
    for seed in range(20):
        item = scan(seed, spacing=1 + seed)
        for step in chain:
            [expected], item = traced(step, item), step(item)
            assert_alike(item, expected)
    assert 3 <= len(plans) <= 6


def test_a_plan_that_looked_at_one_affine_does_not_serve_another():
    spacing = T.Spacingd(BOTH, (1, 1.2, 0.9))
    assert [spacing(scan(0, spacing=size))["image"].shape[1] for size in (1, 2, 2, 1)] == [9, 17, 17, 9]


def test_results_follow_the_seed_whatever_else_draws():
    noise, image = T.RandGaussianNoise(1), torch.zeros(1, 5, 5)

    def run():
        torch.manual_seed(2)
        return [(noise(image), torch.rand(turn % 3)) for turn in range(30)]

    first = run()
    assert_identical(run(), first)
    assert len({float(result.sum()) for result, _ in first}) == 30


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_each_layout_has_its_own_plan(kind):
    flip, array = T.Flip(0), volume((2, 6, 6))
    for view in (array, array.transpose(0, 2, 1), array[:, ::2], array.view(np.int32), array + 1):
        assert_same(flip(kind(view)), view[:, ::-1])


def test_arrays_among_the_arguments_and_own_subclasses_may_change():
    class Gain(ArrayTransform):
        gains = iter([2, 3])

        def apply(self, volume):
            return pointwise.apply(volume, pointwise.scale(next(self.gains)))

    less, ones = np.zeros(1), torch.ones(1, 2, 2)
    recipe = [T.NormalizeIntensity(less, np.ones(1)), Gain()]
    assert [float(step(ones).mean()) for step in recipe] == [1, 2]
    less += 5
    assert [float(step(ones).mean()) for step in recipe] == [-4, 3]


def test_a_list_among_the_arguments_may_change():
    size, image = [8, 8], torch.zeros(1, 16, 16)
    crop = T.CenterSpatialCrop(size)
    assert crop(image).shape == (1, 8, 8)
    size[0] = 4
    assert crop(image).shape == (1, 4, 8)


def test_metadata_shares_nothing_with_the_input_or_the_plan():
    image, flip = meta_tensor(volume((1, 16, 16))), T.Flip(0)
    shifted = T.ShiftIntensity(1)(image)
    gpuload.metadata(flip(image)).records[0].voxel_map[:] = 0
    assert flip(image).affine[0, 3] == 15
    image.affine[0, 0] = 5
    assert gpuload.metadata(shifted).affine[0, 0] == gpuload.metadata(shifted).original_affine[0, 0] == 1


def test_values_that_a_step_reads_are_read_every_time():
    image = torch.arange(8.0).reshape(1, 8, 1)
    crop = T.SpatialCropd("image", roi_start="start", roi_end="end")
    for form in (list, torch.tensor, lambda numbers: np.array([numbers])):
        for start in (1, 4):
            item = {"image": image, "start": form([start, 0]), "end": form([start + 2, 1])}
            assert crop(item)["image"].flatten().tolist() == [start, start + 1]
    one_hot = T.AsDiscrete(to_onehot=8)
    one_hot(image)
    with pytest.raises(gpuload.DataError, match="classes run from 1 to 8"):
        one_hot(image + 1)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_value_passes():
    result = T.Flipd("image", 0)({"image": torch.zeros(1, 2, 2), "graph": torch.eye(3).to_sparse_csr()})
    assert torch.equal(result["graph"].to_dense(), torch.eye(3))


def test_a_plan_keeps_no_image():
    flip, image = T.Flip(0), torch.rand(1, 4, 4)
    watched = [weakref.ref(image), weakref.ref(flip(image))]
    del image
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_threads_share_a_plan():
    flip, images = T.Flip(1), list(torch.rand(400, 1, 16, 16))
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(flip, images)), [image.flip(2) for image in images])
