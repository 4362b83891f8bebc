import monai.transforms as M
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpuload import DataError
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, volume
from tests.transforms.values import assert_as_monai, by_monai, images


def labels(**bounds):
    return images(np.uint8, **bounds).map(lambda image: image % 5)


@given(labels(), st.permutations([1, 2, 3]))
def test_map_label_value(device, label, old):
    assert_as_monai("MapLabelValue", label, device, old, [4, 0, 7], rounding=0)


def test_a_long_map_into_whole_numbers(device):
    old = np.random.default_rng(0).permutation(117).tolist()
    assert_as_monai("MapLabelValue", volume((1, 9, 40), dtype=np.int16), device, old, range(117), np.int64, rounding=0)


def test_class_numbers_and_names_are_mapped_too():
    step = T.MapLabelValued("label", ["cyst", 3], [1, 0], torch.int64)
    assert [step({"label": given})["label"].tolist() for given in ("cyst", 3, 7, [3, 2])] == [1, 0, 7, [0, 2]]
    with pytest.raises(DataError, match=r"'tumour'.*not among the orig_labels"):
        step({"label": "tumour"})


@given(labels(channels=(1, 1)), st.booleans(), st.sampled_from([3, 4]))
def test_brats_classes(device, label, has_channel, enhancing):
    given = label if has_channel else label[0]
    assert_as_monai("ConvertToMultiChannelBasedOnBratsClasses", given, device, enhancing, rounding=0)


@given(labels(channels=(1, 4)), st.booleans())
def test_label_to_mask(device, label, merge):
    assert_as_monai("LabelToMask", label, device, [len(label) - 1, 0], merge, rounding=0)


@pytest.mark.parametrize(
    "named",
    [
        {"argmax": True},
        {"argmax": True, "to_onehot": 4},
        {"argmax": True, "dtype": torch.int64},
        {"threshold": 0.5},
        {"rounding": "torchrounding"},
    ],
)
@given(images(channels=(1, 4)))
def test_as_discrete(device, named, image):
    with_ties = np.round(image * 4) / 4
    assert_same(apply(T.AsDiscrete(**named), with_ties, device), by_monai("AsDiscrete", with_ties, **named))


@given(labels(channels=(1, 1)))
def test_one_hot_after_a_random_step(device, label):
    batch = draws(T.Compose([T.RandFlip(1, 0), T.AsDiscrete(to_onehot=6)]), label, device, 2)
    assert_same(batch[1], by_monai("AsDiscrete", label[:, ::-1], to_onehot=6))


def test_a_class_beyond_the_one_hot_channels_is_named(device):
    with pytest.raises(DataError, match="classes run from 0 to 4, but to_onehot=4"):
        apply(T.AsDiscreted("label", to_onehot=4), {"label": volume((1, 9, 9), dtype=np.uint8) % 5}, device)


def test_as_discrete_on_scores_and_class_numbers():
    item = {"scores": torch.tensor([0.1, 2.0, 0.3]), "label": torch.tensor(2)}
    ours, theirs = (of.AsDiscreted(["scores", "label"], (True, False), 3)(item) for of in (T, M))
    for key in item:
        assert_same(ours[key], theirs[key])
