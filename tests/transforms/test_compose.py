from collections import Counter

import monai.transforms as M
import numpy as np
import pytest
import torch
from scipy import stats

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, numpy, save_nifti, volume

ZERO = np.zeros((1, 1, 1), np.float32)


def digit(of, value):
    """Appends a decimal digit, so that a result spells which steps ran, and in what order."""
    return of.Compose([of.ScaleIntensity(None, None, 9.0), of.ShiftIntensity(float(value))])


def spelled(transform, device="cpu", count=1500):
    return numpy(draws(transform, ZERO, device, count)).astype(int).ravel().tolist()


def test_nested_recipes_run_in_turn(device):
    recipe = T.Compose([digit(T, 1), T.Compose([]), T.Compose([digit(T, 2), digit(T, 3)])])
    assert apply(recipe, ZERO, device).item() == 123
    assert len(recipe) == len(recipe.flatten().transforms) == 6


@pytest.mark.parametrize(
    ("name", "count", "named"),
    [
        ("OneOf", 3, {}),
        ("OneOf", 3, {"weights": (1, 0, 3)}),
        ("RandomOrder", 3, {}),
        ("SomeOf", 3, {"num_transforms": (0, 2)}),
        ("SomeOf", 3, {"num_transforms": 2, "weights": [1, 2, 5]}),
        ("SomeOf", 2, {"num_transforms": (1, 2), "replace": True, "weights": [1, 3]}),
    ],
)
def test_choices_are_distributed_as_monais(name, count, named):
    ours = Counter(spelled(getattr(T, name)([digit(T, i + 1) for i in range(count)], **named)))
    steps = [lambda x, i=i: 10 * x + i + 1 for i in range(count)]
    monais = getattr(M, name)(steps, **named).set_random_state(0)
    theirs = Counter(monais(0) for _ in range(1500))
    assert set(ours) == set(theirs)
    assert stats.chi2_contingency([[ours[key], theirs[key]] for key in ours]).pvalue > 1e-3


def test_a_choice_is_the_same_whether_or_not_its_steps_can_be_fused(device):
    fused = T.SomeOf([digit(T, 1), digit(T, 2), digit(T, 3)], num_transforms=(0, 3))
    apart = T.SomeOf([digit(T, 1), lambda x: 10 * x + 2, digit(T, 3)], num_transforms=(0, 3))
    assert spelled(fused, device, 40) == spelled(apart, device, 40)


def test_an_order_too_long_to_fuse_still_runs_every_step_once():
    orders = spelled(T.RandomOrder([digit(T, i) for i in range(1, 6)]), count=20)
    assert {"".join(sorted(str(order))) for order in orders} == {"12345"}
    assert len(set(orders)) > 10


def test_choices_nest():
    inner = T.OneOf([digit(T, 1), digit(T, 2)])
    counts = Counter(spelled(T.OneOf([T.Compose([inner, inner]), digit(T, 3)])))
    assert (
        stats.chisquare([counts[key] for key in (11, 12, 21, 22, 3)], np.array([1, 1, 1, 1, 4]) * 1500 / 8).pvalue
        > 1e-3
    )


@pytest.mark.parametrize(
    "other", [T.RandShiftIntensity((-2, -1), prob=1), T.Compose([T.RandShiftIntensity((1, 2), prob=1), torch.neg])]
)
def test_crops_share_the_choice_but_draw_for_themselves(other):
    steps = [T.RandSpatialCropSamples(1, 3), T.OneOf([T.RandShiftIntensity((1, 2), prob=1), other])]
    crops = numpy(draws(T.Compose(steps), ZERO, "cpu", 30)).reshape(30, 3)
    assert set(np.sign(crops).sum(axis=1)) == {-3, 3}
    assert len(np.unique(crops)) == 90


def test_branches_may_change_keys_channels_and_the_number_of_crops():
    item = {"image": volume((1, 4, 4))}
    step = T.OneOf([T.RepeatChanneld("image", 2), T.CopyItemsd("image"), T.RandSpatialCropSamplesd("image", 2, 3)])
    results = [step.set_random_state(seed)(item) for seed in range(20)]
    kinds = {len(r) if isinstance(r, list) else (len(r["image"]), *r) for r in results}
    assert kinds == {(2, "image"), (1, "image", "image_0"), 3}


def test_a_call_follows_torchs_seed_or_its_own():
    recipe, image = T.Compose([T.RandGaussianNoise(1)]), volume((1, 4, 4))
    torch.manual_seed(1)
    first, second = recipe(image), recipe(image)
    torch.manual_seed(1)
    assert_same(recipe(image), first)
    assert not torch.equal(first, second)
    assert_same(recipe.set_random_state(5)(image), recipe.set_random_state(5)(image))


def test_a_call_leaves_its_input_alone_and_maps_a_list():
    items = [{"image": torch.tensor(volume((1, 3, 3 + seed), seed)), "id": seed} for seed in range(2)]
    results = T.Compose([T.ShiftIntensityd("image", 1.0)])(items)
    for seed, (given, result) in enumerate(zip(items, results, strict=True)):
        assert_same(given["image"], volume((1, 3, 3 + seed), seed))
        assert_same(result["image"], given["image"] + 1)


def test_the_wrong_form_is_explained():
    with pytest.raises(gpuload.DataError, match=r"ScaleIntensityd\(keys=\.\.\.\)"):
        T.ScaleIntensity()({"image": ZERO})
    with pytest.raises(gpuload.DataError, match="needs a dict"):
        T.ScaleIntensityd("image")(ZERO)


@pytest.mark.parametrize(
    "build",
    [
        lambda: T.Compose([T.Identity]),
        lambda: T.Compose([], map_items=False),
        lambda: T.OneOf([abs, abs], (1,)),
        lambda: T.OneOf([abs, abs], (0, 0)),
        lambda: T.SomeOf([abs, abs], num_transforms=3),
        lambda: T.SomeOf([abs, abs], num_transforms=(2, 1)),
    ],
)
def test_what_cannot_work_is_refused_when_built(build):
    with pytest.raises((TypeError, ValueError)):
        build()


def test_monais_transforms_keep_the_affine_in_a_direct_call(tmp_path):
    path = save_nifti(tmp_path / "scan.nii", volume((6, 5, 4)), np.diag([-2.0, 2, 2, 1]))

    class Unknown(M.Orientation):
        pass

    theirs = [M.Spacing(1.0), Unknown("RAS")]
    wanted = M.Compose([M.LoadImage(ensure_channel_first=True), *theirs])(path)
    result = T.Compose([T.LoadImage(ensure_channel_first=True), *theirs])(path)
    assert_same(result, wanted, 1e-6)
    assert_same(result.affine, wanted.affine)
