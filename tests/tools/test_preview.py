import random

import numpy as np
import PIL.Image
import pytest
import torch

import gpuload
from gpuload import transforms as T
from gpuload.loader.preview import draw_batches, patches_of
from tests.support import assert_identical, scan_head, scan_tail, write_scans


def pixels(path):
    return np.asarray(PIL.Image.open(path).convert("RGB")).astype(int)


def is_coloured(picture):
    return np.ptp(picture, axis=-1) > 40


class Jitter:
    """Draws from every generator that a user's step might."""

    def __init__(self):
        self.own = np.random.default_rng(0)

    def __call__(self, item):
        noise = self.own.random() + random.random() + np.random.random() + torch.rand(()).item()
        return item | {"image": item["image"] + noise}


@pytest.mark.parametrize("seeded_by", ["torch", "recipe"])
def test_it_leaves_the_run_as_it_was(tmp_path, device, seeded_by):
    files = write_scans(tmp_path, 4)

    def run(look):
        gpuload.set_determinism(3)
        recipe = T.Compose([*scan_head(T), *scan_tail(T), Jitter()])
        if seeded_by == "recipe":
            recipe.set_random_state(5)
        loader = gpuload.DataLoader(gpuload.CacheDataset(files, recipe, progress=False, device=device), 2, True)
        look(loader)
        assert loader.cache.stats().decoded == 0
        epoch = iter(loader)
        batches = [next(epoch)]
        look(loader)
        return [*batches, *epoch, *loader], loader.state_dict(), loader.cache.stats().host_hits

    assert_identical(run(lambda loader: loader.preview(tmp_path / "p.png", count=1)), run(lambda loader: None))
    gpuload.set_determinism(None)


def test_the_seed_chooses_the_patches(tmp_path):
    loader = gpuload.DataLoader(gpuload.Dataset(write_scans(tmp_path, 2), [*scan_head(T), *scan_tail(T)]))
    first, again, other = (pixels(loader.preview(tmp_path / "p.png", count=3, seed=seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_subset_shows_only_its_own_samples(tmp_path):
    seen = []
    items = [{"image": np.zeros((1, 4, 4), np.float32), "id": index} for index in range(9)]
    dataset = gpuload.Dataset(items, lambda item: seen.append(item["id"]) or item)
    gpuload.DataLoader(dataset[[2, 7]]).preview(tmp_path / "p.png", count=4)
    assert sorted(seen) == [2, 2, 7, 7]


def test_the_label_lies_on_its_structure_in_every_plane(tmp_path):
    image = torch.zeros(1, 1, 20, 24, 28)
    image[..., 1:6, 15:23, 2:12] = 1  # off every middle slice
    picture = pixels(draw_batches([{"image": image, "label": image}], tmp_path / "p.png", 1, None))[:-40]
    coloured = is_coloured(picture)
    assert (np.diff(coloured.any(1).astype(int)) == 1).sum() == 3
    assert picture[coloured].min() > 100  # over black, the colour would be dark


def test_label_forms():
    classes = torch.tensor([[[0, 1], [2, 2]]])
    one_hot = torch.nn.functional.one_hot(classes).movedim(-1, 1)
    nested = torch.stack([classes == 1, classes > 0], 1)
    image = torch.rand(1, 1, 2, 2)
    for batch in (
        {"mask": classes[:, None], "scan": image},
        {"image": image, "seg": one_hot},
        [{"image": image, "label": nested}],
        (image.numpy(), classes.numpy()),
    ):
        [patch] = patches_of(batch)
        assert np.array_equal(patch.image, image[0]) and np.array_equal(patch.classes, classes[0])
    assert next(patches_of((image, torch.tensor([7])))).caption == "label 7"


def test_pictures_keep_their_colour_unless_a_channel_is_chosen(tmp_path):
    red = torch.zeros(9, 3, 8, 8).index_fill(1, torch.tensor([0]), 1)
    assert is_coloured(pixels(draw_batches([red], tmp_path / "p.png", 9, None))).mean() > 0.2
    assert not is_coloured(pixels(draw_batches([red], tmp_path / "p.png", 9, 0))).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"count": 0}, "count"), ({"channel": 1}, "channel must be below 1"), ({"path": "p.txt"}, "picture format")],
)
def test_wrong_arguments(tmp_path, arguments, message):
    loader = gpuload.DataLoader(gpuload.Dataset([np.zeros((1, 4, 4), np.float32)]))
    with pytest.raises(ValueError, match=message):
        loader.preview(**{"path": tmp_path / "p.png"} | arguments)


@pytest.mark.parametrize(("items", "message"), [([], "no batch"), ([{"age": 3}], "no 2D or 3D image")])
def test_nothing_to_draw(tmp_path, items, message):
    with pytest.raises(gpuload.DataError, match=message):
        gpuload.DataLoader(gpuload.Dataset(items)).preview(tmp_path / "p.png")
