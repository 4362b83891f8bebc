"""Datasets of arrays, the user's own, and any other."""

import copy
import os
import random
from typing import ClassVar

import monai.data as D
import monai.transforms as M
import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import gpuload
from gpuload import transforms as T
from tests.loader.foreign import Numbers, on_cpu
from tests.support import assert_identical, save_nifti, volume
from tests.wrapping import assert_alike, ids_of


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    return [save_nifti(folder / f"{index}.nii.gz", volume((9, 10, 11), index)) for index in range(4)]


def is_prefetched(loader):
    return "prefetch" in str(loader.plan)


class Labelled(Dataset):
    def __init__(self, files, transforms):
        self.files, self.labels, self.transforms = files, [10 + index for index in range(len(files))], transforms

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        return self.transforms(self.files[i]), self.labels[i]


class AsDict(Labelled):
    def __getitem__(self, i):
        return {"class": np.eye(4)[i], "scan": self.transforms(self.files[i]), "name": self.files[i]}


def steps(T=M, *more):
    return T.Compose([T.LoadImage(), T.EnsureChannelFirst(), T.ScaleIntensity(), *more, T.RandFlip(1.0, 1)])


def loaded():
    return M.Compose(steps().transforms[1:])


FULL_SPEED = {
    "own": lambda paths: Labelled(paths, steps()),
    "own dict": lambda paths: AsDict(paths, steps()),
    "own step": lambda paths: Labelled(paths, steps(M, gpuload.deterministic(lambda image: image * 3))),
    "images": lambda paths: D.ImageDataset(paths, transform=loaded()),
    "images and classes": lambda paths: D.ImageDataset(paths, labels=np.eye(4), transform=loaded()),
    "all three": lambda paths: D.ImageDataset(paths, paths[::-1], [3, 1, 2, 0], loaded(), loaded(), M.ToTensor()),
    "arrays": lambda paths: D.ArrayDataset(paths, steps(), paths[::-1], steps(M, M.Resize((4, 5, 6)))),
    "one array": lambda paths: D.ArrayDataset(paths, steps()),
}


@pytest.mark.parametrize("kind", FULL_SPEED)
def test_parts_go_through_the_kernels(paths, kind):
    loader = D.DataLoader(FULL_SPEED[kind](paths), batch_size=3)
    wrapped = on_cpu(loader, cache=kind.startswith("own") or None)
    assert not is_prefetched(wrapped)
    assert_alike(list(wrapped), list(loader))
    stats = wrapped.cache.stats()
    assert stats.vram_items + stats.host_items == len(paths)


def test_your_own_dataset_with_gpuloads_transforms(paths):
    loader = DataLoader(Labelled(paths, steps(T)), batch_size=2)
    assert_identical(list(on_cpu(loader, cache=True)), [[image.cpu(), label] for image, label in loader])


def test_an_image_and_its_mask_share_their_draws(paths):
    def recipe(*own):
        shared = [M.RandSpatialCrop(6), M.RandRotate90(0.5), M.RandAffine(0.5, rotate_range=1, mode="nearest")]
        return M.Compose([M.LoadImage(ensure_channel_first=True), *shared[:1], *own, *shared[1:]])

    dataset = D.ArrayDataset(paths * 4, recipe(M.ShiftIntensity(1)), paths * 4, recipe())
    wrapped = gpuload.wrap(D.DataLoader(dataset, batch_size=16))
    assert not wrapped.plan.fallbacks
    [(images, masks)] = wrapped
    assert torch.equal(images, masks + 1)
    assert len({tuple(image.flatten().tolist()) for image in images}) > 12


@pytest.mark.parametrize(
    "step",
    [
        M.RandBiasField(prob=1),
        M.RandCoarseDropout(2, 3, prob=1),
        M.RandCoarseDropout(2, 3, fill_value=0, prob=1),
        M.RandCoarseShuffle(2, 3, prob=1),
        M.RandRicianNoise(prob=1),
        M.RandSimulateLowResolution(prob=1),
    ],
)
def test_steps_whose_dict_form_draws_for_each_key_stay_paired(step):
    scans = np.random.default_rng(0).random((4, 1, 12, 12, 12), np.float32)
    for images, masks in on_cpu(D.DataLoader(D.ArrayDataset(scans, step, scans, copy.deepcopy(step)), batch_size=2)):
        assert torch.equal(images, masks)


def test_parts_that_draw_differently_are_left_as_they_are(paths):
    dataset = D.ArrayDataset(paths, steps(M, M.RandGaussianNoise()), paths, steps())
    assert is_prefetched(gpuload.wrap(D.DataLoader(dataset)))


class Doubled(Labelled):
    def __getitem__(self, i):
        return 2 * self.transforms(self.files[i]), self.labels[i]


class Inspected(Labelled):
    def __getitem__(self, i):
        image = self.transforms(self.files[i])
        return image + 1 if isinstance(image, torch.Tensor) else image, self.labels[i]


MEMORISED = {}


class MemorisingInItsModule(Labelled):
    def __getitem__(self, i):
        if i not in MEMORISED:
            MEMORISED[i] = self.transforms(self.files[i])
        return MEMORISED[i], self.labels[i]


class MemorisingInItsClass(Labelled):
    items: ClassVar = {"train": [None] * 4}

    def __getitem__(self, i):
        if self.items["train"][i] is None:
            self.items["train"][i] = self.transforms(self.files[i]), self.labels[i]
        return self.items["train"][i]


class Twice(Labelled):
    def __getitem__(self, i):
        return self.transforms(self.files[i]), self.transforms(self.files[i])


class Shifted(Labelled):
    def __getitem__(self, i):
        image = self.transforms(self.files[i])
        image += 1
        return image, self.labels[i]


class RandomLabel(Labelled):
    def __getitem__(self, i):
        return self.transforms(self.files[i]), random.random()


def noisy(T=M):
    return T.Compose([T.LoadImage(ensure_channel_first=True), T.RandGaussianNoise(1.0)])


def distinct_images(loader):
    return len({float(image.sum()) for _ in range(3) for batch in loader for image in batch[0]})


def test_your_own_dataset_is_only_prefetched_and_one_line_says_what_to_do(paths, caplog):
    loader = D.DataLoader(Labelled(paths, steps()), batch_size=2)
    wrapped = on_cpu(loader)
    assert is_prefetched(wrapped)
    assert_alike(list(wrapped), list(loader))
    assert len(caplog.records) == 1 and "cache=True" in caplog.text


@pytest.mark.parametrize("held", [lambda whole: whole, lambda whole: Subset(whole, [3, 0, 2, 1])])
@pytest.mark.parametrize("library", [M, T])
def test_with_cache_true_your_own_dataset_is_cached_up_to_its_random_steps(paths, held, library):
    wrapped = gpuload.wrap(DataLoader(held(Labelled(paths, noisy(library))), 2), cache=True)
    assert distinct_images(wrapped) == 12
    assert (wrapped.plan.fallbacks, wrapped.cache.stats().decoded) == ([], 4)


class Pictures(Dataset):
    """Decodes for itself, and hands a picture to a transform of no library that gpuload knows."""

    def __init__(self, transform):
        self.transform, self.reads = transform, []

    def __len__(self):
        return 4

    def __getitem__(self, i):
        self.reads.append(i)
        picture = PIL.Image.new("L", (6, 5), i)
        return self.transform(picture) if self.transform else picture, i


def scribble(picture):
    picture.putpixel((0, 0), picture.getpixel((0, 0)) + 100)
    return torch.tensor(np.array(picture)) + torch.rand(())


@pytest.mark.parametrize("workers", [0, 1])
def test_with_cache_true_a_transform_of_any_library_runs_on_what_was_cached(workers):
    dataset = Pictures(scribble)
    wrapped = on_cpu(DataLoader(dataset, 2, num_workers=workers), cache=True)
    list(wrapped), dataset.reads.clear()
    assert distinct_images(wrapped) == 12 and not dataset.reads
    assert [(images[:, 0, 0].int() - labels).tolist() for images, labels in wrapped] == [[100, 100]] * 2


def test_with_cache_true_whole_items_are_cached_if_two_reads_agree():
    calls = []
    wrapped = on_cpu(DataLoader(Pictures(lambda picture: calls.append(0) or np.array(picture)), 2), cache=True)
    first = list(wrapped)
    calls.clear()
    assert_identical(list(wrapped), first)
    assert not calls


@pytest.mark.parametrize("kind", [Doubled, Inspected, Twice, Shifted, RandomLabel])
def test_with_cache_true_anything_else_that_differs_between_reads_raises(paths, kind):
    with pytest.raises(ValueError, match="freeze"):
        gpuload.wrap(DataLoader(kind(paths, noisy())), cache=True)


@pytest.mark.parametrize("kind", [Doubled, Inspected, Twice, Shifted, MemorisingInItsModule, MemorisingInItsClass])
def test_with_cache_true_any_other_shape_keeps_its_values(paths, kind):
    fixed = M.Compose(steps().transforms[:3])
    loader = D.DataLoader(kind(paths, fixed), batch_size=2)
    assert_alike(list(on_cpu(loader, cache=True)), list(loader))


def test_with_cache_true_an_item_that_breaks_the_shape_raises(paths):
    class Uneven(Labelled):
        def __getitem__(self, i):
            image = self.transforms(self.files[i % 4])
            return image * 2 if i == 77 else image, 0

    with pytest.raises(ValueError, match="77"):
        list(gpuload.wrap(DataLoader(Uneven(paths * 50, noisy())), cache=True))


class Table:
    """Like a pandas Series, it is indexed by name and iterates over its values."""

    def __init__(self, rows):
        self.rows = dict(rows)

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return iter(self.rows.values())

    def __getitem__(self, name):
        return self.rows[name]


def labels_of(loader):
    return torch.cat([labels for _, labels in loader]).flatten().tolist()


@pytest.mark.parametrize("held", [dict, Table])
def test_an_image_datasets_labels_are_taken_by_index_and_followed(paths, held):
    labels = held({3: 13, 1: 11, 0: 10, 2: 12})
    wrapped = on_cpu(D.DataLoader(D.ImageDataset(paths, labels=labels, transform=loaded()), batch_size=4))
    assert labels_of(wrapped) == [10, 11, 12, 13]
    getattr(labels, "rows", labels)[1] = 7
    assert labels_of(wrapped) == [10, 7, 12, 13]
    assert not is_prefetched(wrapped)


def test_gpuloads_datasets_take_pairs_with_monais_transforms(paths):
    dataset = gpuload.CacheDataset(
        [(path, 7) for path in paths], steps(M, M.Lambda(lambda x: x.cumsum(1))), progress=False
    )
    assert [fallback.split(":")[0] for fallback in dataset.plan.fallbacks] == ["Lambda"]
    assert (dataset[0][0].shape, dataset[0][1]) == ((1, 9, 10, 11), 7)


def test_gpuloads_datasets_can_be_concatenated(paths):
    parts = [gpuload.CacheDataset(paths[i : i + 2], steps(T, *more)) for i, more in ((0, []), (2, [T.Flip(0)]))]
    loader = gpuload.DataLoader(parts[0] + parts[1], batch_sampler=[[3, 0, 2], [1]], meta=True)
    batch = next(iter(loader))
    assert torch.equal(batch, torch.stack([parts[1][1], parts[0][0], parts[1][0]]))
    assert [meta.source for meta in gpuload.metadata(batch)] == [paths[3], paths[0], paths[2]]
    loader.cache.set_budget(vram=10_000, host=0)
    assert loader.cache.stats().vram_budget == 10_000


def test_previews(paths, tmp_path):
    for kind in (Labelled, Doubled):
        assert gpuload.wrap(D.DataLoader(kind(paths, steps()))).preview(tmp_path / "seen.png", count=2).exists()


@pytest.mark.parametrize("cache", [True, None])
@pytest.mark.parametrize("workers", [0, 2])
def test_cached_items_and_augmentation(cache, workers):
    loader = DataLoader(Numbers(), batch_size=4, num_workers=workers)
    wrapped = on_cpu(loader, cache=cache, transform=T.RandFlipd("image", 1.0, 1))
    for _ in range(2):
        batches = list(wrapped)
        assert_identical([batch["image"] for batch in batches], [batch["image"].flip(3) for batch in loader])
    assert wrapped.cache.stats().decoded == (6 if cache else 0)
    readers = torch.cat([batch["reader"] for batch in batches]).tolist()
    assert readers.count(os.getpid()) <= (1 if workers else 6)  # the first item is read once more, for its size


@pytest.mark.parametrize("cache", [True, None])
def test_added_augmentation_draws_for_each_item_and_epoch(cache):
    dataset = TensorDataset(torch.zeros(4, 1, 2, 2), torch.arange(4))
    loader = gpuload.DataLoader(dataset, 2, cache=cache, transform=T.RandShiftIntensity(1.0, prob=1.0))
    batches = [batch for _ in range(2) for batch in loader]
    assert len({float(image[0, 0, 0]) for images, _ in batches for image in images}) == 8
    assert torch.cat([labels for _, labels in batches]).tolist() == [0, 1, 2, 3] * 2


def test_cached_items_keep_their_metadata(paths):
    loader = D.DataLoader(Doubled(paths, M.Compose(steps().transforms[:3])), batch_size=2)
    assert_alike(list(on_cpu(loader, cache=True)), list(loader))


def test_caching_never_freezes_an_augmentation(paths):
    rare = M.Compose([M.LoadImage(ensure_channel_first=True), M.RandFlip(0.1)]).set_random_state(0)
    with pytest.raises(ValueError, match="freeze"):
        gpuload.wrap(DataLoader(Doubled(paths, rare)), cache=True)


@pytest.mark.parametrize("held", [lambda dataset: dataset, lambda dataset: dataset + dataset])
def test_a_rare_draw_is_found_before_it_is_cached(held):
    generator = np.random.default_rng(1)  # its first draw below 0.02 is its 62nd

    class Rare(Numbers):
        def __getitem__(self, index):
            return torch.ones(1, 2, 2) * (generator.random() < 0.02)

    with pytest.raises(ValueError, match="freeze"):
        gpuload.wrap(DataLoader(held(Rare())), cache=True)


@pytest.mark.parametrize("held", [lambda smart: smart, lambda smart: Subset(smart, [1, 0]), D.Dataset])
def test_a_smart_cache_keeps_moving_through_its_list(held):
    smart = D.SmartCacheDataset([{"id": i} for i in range(6)], None, 1.0, 2, progress=False, shuffle=False)
    loader = DataLoader(held(smart))
    with pytest.raises(ValueError, match="SmartCacheDataset"):
        gpuload.wrap(loader, cache=True)
    wrapped, seen = gpuload.wrap(loader), []
    for _ in range(3):
        seen += ids_of(wrapped)
        smart.update_cache()
    smart.shutdown()
    assert sorted(seen) == list(range(6))
