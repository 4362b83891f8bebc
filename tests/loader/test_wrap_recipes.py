"""Public recipes, built from MONAI's own objects."""

import monai.data as D
import monai.transforms as M
import numpy as np
import pytest
import torch

import gpuload
from benchmarks import public_recipes
from benchmarks.public_recipes import RECIPES
from tests.io.writers import noise, write_series
from tests.test_public_recipes import item_for
from tests.wrapping import assert_alike, form_of


@pytest.mark.parametrize("name", RECIPES or [pytest.param(None, marks=pytest.mark.skip("../shared is not here"))])
def test_a_recipe_wraps_with_no_fallback(name, tmp_path):
    loader = D.DataLoader(D.Dataset([item_for(tmp_path, name)], M.Compose(public_recipes.steps(M, name))))
    loader.dataset.transform.set_random_state(0)
    wrapped = gpuload.wrap(loader, seed=0)
    assert wrapped.plan.fallbacks == []
    batch = next(iter(wrapped))
    assert form_of(batch) == form_of(next(iter(loader)))
    assert D.decollate_batch(batch)


def test_the_fast_recipe_from_monais_cache_without_metadata(shared, tmp_path):
    recipe = M.Compose(public_recipes.steps(M, "spleen_fast_train"))
    loader = D.ThreadDataLoader(D.CacheDataset([item_for(tmp_path, "spleen_fast_train")], recipe, copy_cache=False))
    D.set_track_meta(False)
    try:
        wrapped = gpuload.wrap(loader)
        assert wrapped.plan.fallbacks == []
        assert form_of(list(wrapped)) == form_of(list(loader))
    finally:
        D.set_track_meta(True)


class ConvertToMultiChannelBasedOnBratsClassesd(M.MapTransform):
    """MONAI's name, for other label values."""

    calls = 0

    def __call__(self, data):
        self.calls += 1
        label = data["label"]
        return {**data, "label": torch.stack([label >= 2, label >= 1, label == 2]).float()}


def test_brats_with_your_own_converter_is_cached_and_right(shared, tmp_path):
    steps, own = public_recipes.steps(M, "brats_train"), ConvertToMultiChannelBasedOnBratsClassesd("label")
    steps[3:6] = [gpuload.deterministic(own)]
    for step in steps[-7:]:
        step.prob = float(isinstance(step, M.RandFlipd))  # the crop is larger than the scan, so nothing is left to draw
    loader = D.DataLoader(D.CacheDataset([item_for(tmp_path, "brats_train")] * 2, M.Compose(steps), cache_rate=0))
    wrapped = gpuload.wrap(loader, vram_budget="1GB", output_device="cpu")
    epochs = [list(wrapped) for _ in range(3)]
    assert (own.calls, wrapped.cache.stats().vram_items) == (1, 2)  # the two rows are one sample
    assert [fallback.split(":")[0] for fallback in wrapped.plan.fallbacks] == [type(own).__name__]
    assert_alike(epochs[-1], list(loader))


@pytest.mark.parametrize("reader", ["ITKReader", "PydicomReader"])
@pytest.mark.parametrize("collate_fn", [D.list_data_collate, D.pad_list_data_collate])
def test_the_spacing_that_a_reader_gives_is_in_the_metadata(tmp_path, reader, collate_fn):
    affines = np.diag([0.8, 1.5, 2.5, 1]), np.diag([2, 1, 3, 1])
    files = [{"image": str(write_series(tmp_path / str(i), noise((6, 8, 4)), a))} for i, a in enumerate(affines)]
    recipe = M.Compose([M.LoadImaged("image", reader, ensure_channel_first=True), M.Orientationd("image", "SAR")])
    loader = D.DataLoader(D.Dataset(files, recipe), batch_size=2, collate_fn=collate_fn)
    wrapped = gpuload.wrap(loader, output_device="cpu")
    [theirs], [ours] = loader, wrapped
    assert not wrapped.plan.fallbacks
    torch.testing.assert_close(ours["image"].meta["spacing"], theirs["image"].meta["spacing"])
