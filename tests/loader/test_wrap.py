"""MONAI's loaders and datasets under `wrap`."""

import json
import pickle
import random

import monai.data as D
import monai.transforms as M
import numpy as np
import pytest
import torch
from monai.apps import DecathlonDataset, MedNISTDataset
from torch.utils import data as torch_data

import gpuload
from gpuload.loader import dispatch
from tests.loader.wrapping import Counted, augmented, is_translated, on_cpu
from tests.support import assert_identical, numpy, save_nifti, volume, write_scans
from tests.wrapping import BOTH, assert_alike, form_of, head, ids_of


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), 5)


def fixed():
    return M.Compose([*head(), M.CenterSpatialCropd(BOTH, 12), M.RandFlipd(BOTH, 1.0, 1)])


class Renamed(D.CacheDataset):
    def describe(self):
        return "a subclass that leaves item access alone"


def of_two_recipes(files, _):
    other = M.Compose([*head(), M.CenterSpatialCropd(BOTH, 12)])
    return torch_data.Subset(
        D.Dataset(files[:2], fixed()) + D.CacheDataset(files[2:], other, progress=False), [4, 0, 1, 3]
    )


DATASETS = {
    "plain": lambda files, _: D.Dataset(files, fixed()),
    "filled": lambda files, _: D.CacheDataset(files, fixed(), progress=False),
    "half filled": lambda files, _: D.CacheDataset(files, fixed(), cache_rate=0.5, progress=False),
    "lazily filled": lambda files, _: D.CacheDataset(files, fixed(), runtime_cache=True),
    "subclass": lambda files, _: Renamed(files, fixed(), progress=False),
    "persistent": lambda files, folder: D.PersistentDataset(files, fixed(), folder),
    "lmdb": lambda files, folder: D.LMDBDataset(
        files, fixed(), folder, progress=False, lmdb_kwargs={"map_size": 1 << 26}
    ),
    "subset": lambda files, _: torch_data.Subset(D.CacheDataset(files, fixed(), progress=False)[1:], [3, 0, 2]),
    "one recipe": lambda files, _: D.Dataset(files[3:], recipe := fixed()) + D.Dataset(files[:2], recipe),
    "two recipes": of_two_recipes,
}


@pytest.mark.parametrize("kind", DATASETS)
def test_batches_are_the_originals(files, tmp_path, kind, device):
    loader = D.DataLoader(DATASETS[kind](files, tmp_path), batch_size=2)
    wrapped = on_cpu(loader, device=device)
    assert not wrapped.plan.fallbacks
    assert (len(wrapped), wrapped.batch_size, wrapped.dataset) == (len(loader), 2, loader.dataset)
    ours, theirs = list(wrapped), list(loader)
    if kind in ("persistent", "lmdb"):  # MONAI's own entries may lose their affines
        assert (tmp_path / "gpuload").is_dir()
        assert wrapped.cache.stats().disk_items == len(files)
        theirs = list(D.DataLoader(D.Dataset(files, fixed()), batch_size=2))
    assert_alike(ours, theirs)


@pytest.mark.parametrize("kind", [D.DataLoader, D.ThreadDataLoader, torch_data.DataLoader])
def test_each_loader_keeps_its_way_of_collating_crops(files, kind):
    loader = kind(D.Dataset(files, augmented()), batch_size=2, drop_last=True)
    assert form_of(list(on_cpu(loader))) == form_of(list(loader))


def test_your_own_collate_gets_what_it_got(files):
    def collate(items):
        return {"names": [item["image"].meta["filename_or_obj"] for item in items], "first": items[0]["image"]}

    loader = D.DataLoader(D.Dataset(files, fixed()), batch_size=2, collate_fn=collate)
    assert_alike(list(on_cpu(loader)), list(loader))


@pytest.mark.parametrize("options", [{"collate_fn": D.pad_list_data_collate, "batch_size": 3}, {"batch_size": None}])
def test_padding_and_no_batching(files, options):
    loader = torch_data.DataLoader(D.Dataset(files, M.Compose(head())), **options)
    assert_alike(list(on_cpu(loader)), list(loader))


def test_samplers_are_followed(files):
    dataset = D.Dataset(files, fixed())
    assert ids_of(gpuload.wrap(D.DataLoader(dataset, sampler=[4, 4, 1]))) == [4, 4, 1]
    by_batch = gpuload.wrap(D.DataLoader(dataset, batch_sampler=[[3], [0, 2]]))
    assert [batch["id"].tolist() for batch in by_batch] == [[3], [0, 2]]
    weighted = torch_data.WeightedRandomSampler([0, 1, 0, 1, 0], 20)
    assert set(ids_of(gpuload.wrap(D.DataLoader(dataset, sampler=weighted)))) == {1, 3}


class Pairs(torch_data.Sampler):
    """Moves on with each pass."""

    def __init__(self):
        self.starts = [0, 1, 2]

    def __len__(self):
        return 1

    def __iter__(self):
        yield [self.starts.pop(0), 4]


@pytest.mark.parametrize(
    "sampler",
    [lambda: torch_data.BatchSampler(range(5), 2, False), lambda: [[3], [0, 2]], Pairs, lambda: (p for p in [[1, 2]])],
    ids=["torch's", "a list", "with state", "a generator"],
)
def test_a_sampler_of_lists_without_a_batch_size(files, sampler):
    ours, theirs = (D.DataLoader(D.Dataset(files, fixed()), batch_size=None, sampler=sampler()) for _ in range(2))
    assert_alike(list(on_cpu(ours)), list(theirs))


def test_a_sampler_of_lists_is_refused_where_it_cannot_be_followed(files):
    for dataset, options in ((D.Dataset(files, fixed()), {"cache": True}), (gpuload.Dataset(files), {})):
        with pytest.raises(ValueError, match="batch_sampler"):
            gpuload.wrap(D.DataLoader(dataset, batch_size=None, sampler=[[0, 1]]), **options)
    assert is_translated(gpuload.wrap(D.DataLoader(D.Dataset(files, fixed()), batch_size=None, sampler=[1, 0])))


def two_views(data):
    return [data, data]


@pytest.mark.parametrize(
    "steps",
    [
        [M.RandSpatialCropSamplesd(BOTH, 8, 2), M.RandSpatialCropSamplesd(BOTH, 4, 3)],
        [M.Compose([M.RandSpatialCropSamplesd(BOTH, 8, 2), M.RandSpatialCropSamplesd(BOTH, 4, 3)])],
        [M.RandSpatialCropSamplesd(BOTH, 8, 3), two_views],
        [two_views, M.RandSpatialCropSamplesd(BOTH, 8, 3)],
    ],
    ids=["in a row", "nested", "your own last", "your own first"],
)
def test_crops_of_crops_are_batched_as_before(files, steps):
    loader = D.DataLoader(D.Dataset(files[:2], M.Compose([*head(), *steps])), batch_size=2)
    assert form_of(list(on_cpu(loader))) == form_of(list(loader))


def test_a_choice_between_crops_is_translated(files):
    choice = M.OneOf([M.RandSpatialCropSamplesd(BOTH, 8, 2) for _ in range(2)])
    assert is_translated(gpuload.wrap(D.DataLoader(D.Dataset(files, M.Compose([*head(), choice, lambda data: data])))))


def test_a_distributed_sampler_is_followed_through_its_own_set_epoch(files):
    dataset = D.Dataset(files, fixed())
    sampler = D.DistributedSampler(dataset, num_replicas=2, rank=1)
    wrapped = gpuload.wrap(D.DataLoader(dataset, sampler=sampler))
    assert wrapped.sampler is sampler
    for epoch in (3, 0, 7):
        sampler.set_epoch(epoch)
        assert ids_of(wrapped) == list(sampler)


def test_seeding_carries_over(files):
    def run(seed, generator=None):
        torch.manual_seed(seed)
        recipe = augmented(M.RandImageFilterd("image", "mean", 3, 0.5))
        wrapped = gpuload.wrap(D.DataLoader(D.Dataset(files, recipe), shuffle=True, generator=generator))
        return torch.cat([batch["image"].as_tensor() for _ in range(2) for batch in wrapped])

    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
    assert not torch.equal(*run(0).chunk(2))
    assert torch.equal(run(0, torch.Generator().manual_seed(5)), run(1, torch.Generator().manual_seed(5)))


def test_a_budget_overrides_cache_rate(files):
    def cached(dataset, **budgets):
        wrapped = gpuload.wrap(D.DataLoader(dataset), **budgets)
        list(wrapped)
        return wrapped.cache.stats().vram_items + wrapped.cache.stats().host_items

    assert cached(D.Dataset(files, fixed())) == 5
    assert cached(D.CacheDataset(files, fixed(), cache_rate=0)) == 0
    assert cached(D.CacheDataset(files, fixed(), cache_num=2, progress=False)) == 2
    assert cached(D.CacheDataset(files, fixed(), cache_rate=0), vram_budget="1GB") == 5


def test_a_filled_cache_is_the_source_and_is_left_alone(tmp_path, caplog):
    dispatch.tell_once.cache_clear()
    loader = D.DataLoader(D.CacheDataset(write_scans(tmp_path, 2), fixed(), progress=False))
    before = list(loader)
    for path in tmp_path.iterdir():
        path.unlink()
    for _ in range(2):
        ours = list(on_cpu(loader))
        assert_alike(ours, before)
        ours[0]["image"].zero_()
    assert_alike(list(loader), before)
    assert caplog.text.count("cache_rate=0") == 1


def test_wrapping_twice(files):
    wrapped = gpuload.wrap(D.DataLoader(D.Dataset(files, fixed())), vram_budget="1GB")
    assert gpuload.wrap(wrapped) is gpuload.wrap(wrapped, vram_budget="1GB") is wrapped
    plain = gpuload.wrap(wrapped, meta=False)
    assert type(next(iter(plain))["image"]) is torch.Tensor
    assert plain.cache.stats().vram_budget == 10**9


def test_later_changes_to_the_dataset_are_followed(files):
    dataset = D.CacheDataset(files[:2], fixed(), progress=False)
    loader = D.DataLoader(dataset)
    wrapped = on_cpu(loader)
    list(wrapped), list(loader)
    cache = wrapped.cache
    dataset.epoch = 1
    assert wrapped.cache is cache
    dataset.set_data(files[2:])
    assert_alike(list(wrapped), list(loader))
    dataset.transform.transforms[-1].prob = 0.0
    assert_alike(list(wrapped), list(loader))


def test_a_random_dataset_inside_another_is_not_frozen(files):
    inner = D.Dataset(files, M.Compose([*head(), M.RandGaussianNoised("image", 1.0)]))
    wrapped = gpuload.wrap(D.DataLoader(D.Dataset(inner, M.ScaleIntensityd("image"))))
    assert not torch.equal(next(iter(wrapped))["image"], next(iter(wrapped))["image"])


def test_a_subclass_with_its_own_item_access_is_not_translated(files):
    class Noisy(D.Dataset):
        def _transform(self, index):
            return {**super()._transform(index), "noise": random.random()}

    wrapped = gpuload.wrap(D.DataLoader(Noisy(files, fixed())))
    assert len({float(batch["noise"]) for _ in range(2) for batch in wrapped}) == 10


def test_unequal_affines_run_as_before_with_one_warning(tmp_path):
    image = save_nifti(tmp_path / "image.nii", volume((9, 9, 9)), np.diag([2.0, 2, 2, 1]))
    files = [{"image": image, "label": save_nifti(tmp_path / "label.nii", volume((9, 9, 9)))}] * 2
    recipe = M.Compose([*head()[:2], M.RandSpatialCropd(BOTH, 4)])
    with pytest.warns(UserWarning, match="grids") as caught:
        assert len(list(gpuload.wrap(D.DataLoader(D.Dataset(files, recipe))))) == 2
    assert len(caught) == 1


def test_gpuloads_datasets_take_monais_transforms(files):
    dataset = gpuload.CacheDataset(files, M.Compose([*fixed().transforms, Counted("image")]), progress=False)
    theirs = D.DataLoader(D.Dataset(files, dataset.transform))
    assert_alike(list(gpuload.DataLoader(dataset, output_device="cpu")), list(theirs))
    assert_alike(dataset[1], theirs.dataset[1])
    assert type(next(iter(gpuload.DataLoader(dataset, meta=False)))["image"]) is torch.Tensor
    assert_alike(list(gpuload.DataLoader(theirs.dataset, output_device="cpu")), list(theirs))


def test_further_steps_follow_the_recipe(files):
    loader = D.DataLoader(D.Dataset(files, fixed()))
    wrapped = on_cpu(loader, transform=gpuload.transforms.RandFlipd("image", 1.0, 0))
    np.testing.assert_array_equal(
        numpy(next(iter(wrapped))["image"])[:, :, ::-1], numpy(next(iter(on_cpu(loader)))["image"])
    )


def test_a_wrapped_loader_can_be_pickled(files):
    wrapped = gpuload.wrap(
        D.DataLoader(D.Dataset(files, augmented(M.RandImageFilterd("image", "mean", 3, 0.5)))), seed=0
    )
    list(wrapped)
    twin = pickle.loads(pickle.dumps(wrapped))
    assert_identical(list(twin), list(wrapped))


def test_public_datasets(shared):
    recipe = M.Compose([*head()[:3], M.ResizeWithPadOrCropd(BOTH, 24)])
    dataset = DecathlonDataset(shared / "data", "Task04_Hippocampus", "validation", recipe, val_frac=0.02, cache_rate=0)
    pictures = MedNISTDataset(shared / "data/other", "training", M.LoadImaged("image"), cache_rate=0)
    for loader in (D.DataLoader(dataset, batch_size=3), D.DataLoader(pictures, batch_size=3)):
        assert not on_cpu(loader).plan.fallbacks
        assert_alike(list(on_cpu(loader)), list(loader))


@pytest.mark.parametrize(
    ("given", "options", "error", "words"),
    [
        (lambda dataset: dataset, {}, TypeError, "gpuload.DataLoader"),
        (lambda dataset: iter(dataset), {}, TypeError, "takes a DataLoader"),
        (D.DataLoader, {"vram_budget": "lots"}, ValueError, "vram_budget"),
        (D.DataLoader, {"cache": False, "vram_budget": 0}, ValueError, "cache=False"),
        (D.DataLoader, {"device": "tpu"}, ValueError, "device"),
        (lambda dataset: D.DataLoader(dataset, sampler=[0]), {"shard": True}, ValueError, "sampler"),
        (lambda dataset: gpuload.DataLoader(dataset), {"seed": 1}, ValueError, "already"),
    ],
)
def test_what_cannot_be_wrapped_says_why(files, given, options, error, words):
    with pytest.raises(error, match=words):
        gpuload.wrap(given(D.Dataset(files, fixed())), **options)


def test_a_replaced_inner_transform_is_noticed(files):
    flip = M.Flipd("image", 0)
    loader = D.DataLoader(D.Dataset(files, M.Compose([*head(), flip])))
    wrapped = gpuload.wrap(loader, output_device="cpu")
    list(wrapped)
    flip.flipper = M.Flip(1)
    assert_alike(list(wrapped), list(loader))


@pytest.mark.parametrize("column", [list, np.array, torch.tensor])
def test_labels_and_lists_that_change_in_place_are_followed(files, column):
    dataset = D.ImageDataset([item["image"] for item in files], labels=column(list(range(len(files)))))
    loader = D.DataLoader(dataset)
    wrapped = on_cpu(loader)
    assert is_translated(wrapped)
    list(wrapped)
    dataset.labels[0] = 9
    assert_alike(list(wrapped), list(loader))
    dataset.image_files.reverse()
    assert_alike(list(wrapped), list(loader))


def test_a_dict_of_the_list_that_changes_in_place_is_followed(files):
    loader = D.DataLoader(D.Dataset([dict(item) for item in files], fixed()), batch_size=2)
    wrapped = on_cpu(loader)
    list(wrapped)
    loader.dataset.data[0]["image"] = files[3]["image"]
    loader.dataset.data[0]["label"] = files[3]["label"]
    assert_alike(list(wrapped), list(loader))


def crops_of(images, count):
    crops = M.RandSpatialCropSamplesd(BOTH, 12, count)
    return D.PatchDataset(images, crops, count, M.ShiftIntensityd("image", 2))


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 4}, {"batch_size": 3, "drop_last": True}, {"batch_size": 1}, {"batch_size": 3, "num_workers": 2}],
)
def test_a_patch_dataset_gives_its_patches_in_its_order(files, options):
    loader = D.DataLoader(crops_of(D.Dataset(files, fixed()), 2), **options)
    wrapped = on_cpu(loader)
    assert not wrapped.plan.fallbacks and len(wrapped) == len(loader)
    assert_alike(list(wrapped), list(loader))


@pytest.mark.parametrize(
    "make",
    [
        lambda files, _: D.Dataset(D.CacheDataset(files, M.Compose(head()), progress=False), fixed().transforms[-2:]),
        lambda files, _: D.Dataset(D.CacheDataset(files, M.Compose(head()), cache_rate=0), fixed().transforms[-2:]),
        lambda files, folder: D.CacheNTransDataset(files, fixed(), 3, folder),
    ],
    ids=["over a filled cache", "over an empty cache", "CacheNTransDataset"],
)
def test_datasets_that_cache_a_part_of_their_recipe(files, tmp_path, make):
    wrapped = on_cpu(D.DataLoader(make(files, tmp_path), batch_size=2))
    assert not wrapped.plan.fallbacks
    assert_alike(list(wrapped), list(D.DataLoader(D.Dataset(files, fixed()), batch_size=2)))


def test_metadata_is_real_and_is_that_of_the_original(files):
    loader = D.DataLoader(D.CacheDataset(files, augmented(), progress=False), batch_size=2)
    ours, theirs = next(iter(on_cpu(loader)))["image"], next(iter(loader))["image"]
    assert type(ours.meta) is dict and ours.meta.keys() >= theirs.meta.keys() - {"crop_center"}
    for name in theirs.meta.keys() - {"affine", "crop_center"}:
        assert form_of(ours.meta[name]) == form_of(theirs.meta[name]), name
        np.testing.assert_equal(np.asarray(ours.meta[name]), np.asarray(theirs.meta[name]), name)
    assert json.dumps(ours.applied_operations, default=str).count("RandCropByPosNegLabel") == 4
