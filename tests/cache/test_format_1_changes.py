"""Release 0.1.0 wrote `format_1_changes/` from these cases. Never write it again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gpuload
from gpuload import transforms as T

BOTH = ("image", "label")
IMAGE = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4) / 4
LABEL = np.arange(24).reshape(1, 2, 3, 4) % 5
BARE = {"image": IMAGE, "label": LABEL[0]}
ADD_CHANNEL = T.EnsureChannelFirstd("label", channel_dim="no_channel")

# A sample, its recipe, and whether that release stored other values than the recipe gives now.
CASES = {
    "flipped tuple": ((IMAGE, LABEL), [T.Flip(0)], False),
    "shifted tuple": ((IMAGE, LABEL), [T.ShiftIntensity(1.0)], True),
    "bare mask left alone": (BARE, [T.ShiftIntensityd("image", 1.0)], False),
    "bare mask given a channel": (BARE, [ADD_CHANNEL, T.Flipd(BOTH, 0)], False),
    "flipped bare mask": (BARE, [T.Flipd(BOTH, 0)], True),
    "function after the head": ({"image": IMAGE}, [T.Flipd("image", 0), T.Lambdad("image", lambda x: x * 2)], False),
}


@pytest.mark.parametrize(("sample", "recipe", "has_changed"), CASES.values(), ids=CASES)
def test_only_entries_with_other_values_are_rebuilt(tmp_path, sample, recipe, has_changed):
    folder = shutil.copytree(Path(__file__).with_name("format_1_changes"), tmp_path / "cache")
    expected = gpuload.Dataset([sample], recipe, device="cpu")[0]
    for decoded in has_changed, 0:
        stored = gpuload.PersistentDataset([sample], recipe, folder, device="cpu")
        np.testing.assert_equal(*(_arrays(item) for item in (stored[0], expected)))
        assert stored.cache.stats().decoded == decoded


def test_a_new_entry_beside_format_1_is_built_once(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format_1_changes"), tmp_path / "cache")
    for decoded in 1, 0:
        stored = gpuload.PersistentDataset([(IMAGE + 1, LABEL)], T.ShiftIntensity(1.0), folder, device="cpu")
        assert np.array_equal(stored[0][1], LABEL) and stored.cache.stats().decoded == decoded


def _arrays(item):
    return [np.asarray(value) for value in (item.values() if isinstance(item, dict) else item)]
