"""ToTensord without metadata, and VISTA3D's Relabeld, under wrap."""

import monai.data as D
import monai.transforms as M
import numpy as np
import pytest
from monai.apps.vista3d.transforms import Relabeld

import gpuload
from tests.support import meta_tensor, volume
from tests.transforms.spatial.oracle import OBLIQUE
from tests.wrapping import BOTH, assert_alike


def test_plain_tensors_have_monais_note_of_their_conversion():
    data = [{"image": meta_tensor(volume((1, 8, 10), seed), OBLIQUE), "label": seed} for seed in range(2)]
    step = M.ToTensord(BOTH, track_meta=False)
    original = D.DataLoader(D.Dataset(data, M.Compose([step])), batch_size=2)
    wrapped = gpuload.wrap(original, device="cpu")
    [ours], [theirs] = wrapped, original
    assert_alike(ours, theirs)
    assert step.inverse(D.decollate_batch(ours)[0])["image_transforms"] == [] and not wrapped.plan.fallbacks


@pytest.mark.parametrize("names", [["a", "b", "other", "a"], [None] * 4], ids=["named", "default"])
def test_relabel_takes_the_table_that_each_sample_names(names):
    label = meta_tensor(volume((1, 8, 10), 0, np.int16) % 4, OBLIQUE)
    data = [{"label": label} | ({"dataset_name": name} if name else {}) for name in names]
    step = Relabeld("label", {"a": [(1, 2), (2, 7)], "b": [(3, 0)], "default": [(1, 9)]})
    original = D.DataLoader(D.Dataset(data, M.Compose([step])), batch_size=2)
    wrapped = gpuload.wrap(original, device="cpu")
    assert_alike(list(wrapped), list(original))
    assert not wrapped.plan.fallbacks
