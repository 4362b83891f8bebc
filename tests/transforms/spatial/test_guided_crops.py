"""Crops by label and by weight, drawn on the host from the cache's index, and on the device."""

import itertools
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from monai.transforms.utils import correct_crop_centers, map_binary_to_indices, map_classes_to_indices

import gpuload
from tests.support import apply, assert_identical, assert_same, draws, meta_tensor, numpy, save_nifti, volume
from tests.transforms.spatial.oracle import BOTH, OBLIQUE, M, T, assert_same_image, assert_shares, numbered, starts_of

SHAPE, SIZE = (7, 6, 11), (4, 3, 6)


def sample(shape=SHAPE):
    """Classes 0, 1 and 3, and a guide that is above 0 in about two thirds of the voxels."""
    label = np.random.default_rng(0).choice(np.array([0, 1, 3], np.uint8), (1, *shape), p=[0.9, 0.07, 0.03])
    return {"image": numbered(shape), "label": label, "guide": volume((2, *shape)) - 1}


@pytest.fixture(params=["cached index", "on the device"])
def before(request):
    """Steps before the crop. One that may write the label leaves the cache nothing to index."""
    return [] if request.param == "cached index" else [T.RandFlipd(BOTH, prob=0.0)]


def batch_of(steps, item, device, count=500, meta=False):
    dataset = gpuload.CacheDataset([item], T.Compose(steps), progress=False, device=device)
    loader = gpuload.DataLoader(dataset, batch_size=count, sampler=[0] * count, seed=0, meta=meta)
    return next(iter(loader))


def chances_of_starts(lists, ratios, shape, size):
    """By MONAI's own lists of centres and its rule for keeping a crop inside."""
    chances = Counter()
    for listed, ratio in zip(lists, ratios, strict=True):
        for flat in numpy(listed) if ratio else ():
            centre = correct_crop_centers(np.unravel_index(flat, shape), size, shape)
            chances[tuple(np.subtract(centre, np.floor_divide(size, 2)).tolist())] += ratio / len(listed)
    return chances


@pytest.mark.parametrize("ndim", [2, 3])
def test_positive_and_negative_centres(device, before, ndim):
    shape, size = SHAPE[-ndim:], SIZE[-ndim:]
    item = sample(shape)
    crop = T.RandCropByPosNegLabeld(BOTH, "label", size, pos=2, neg=1, num_samples=4, image_key="guide")
    batch = batch_of([*before, crop], item, device)
    starts, lists = starts_of(batch["image"], shape), map_binary_to_indices(item["label"], item["guide"])
    assert_shares(starts, chances_of_starts(lists, (2, 1), shape, size))
    for key, (row, start) in itertools.product(BOTH, enumerate(starts[:20])):
        assert_same(batch[key][row], item[key][(..., *map(slice, start, np.add(start, size)))])


def test_every_voxel_of_a_class_is_as_likely(device, before):
    """Crops of one voxel show the centres themselves. Dense and sparse runs go to different parts of the index."""
    label = sample()["label"]
    label[0, 2, :4] = 1
    crop = T.RandCropByPosNegLabeld(BOTH, "label", 1, neg=0, num_samples=8)
    batch = batch_of([*before, crop], {"image": numbered(SHAPE), "label": label}, device)
    assert_shares(starts_of(batch["image"], SHAPE), dict.fromkeys(map(tuple, np.argwhere(label[0]).tolist()), 1))


@pytest.mark.parametrize("one_hot", [False, True])
def test_centres_by_class(device, before, one_hot):
    item, ratios = sample(), (1, 0, 5, 3)
    if one_hot:
        item["label"] = (item["label"] == np.arange(4).reshape(4, 1, 1, 1)).astype(np.uint8)
    crop = T.RandCropByLabelClassesd(BOTH, "label", SIZE, ratios, 4, 4, image_key="guide", warn=False)
    lists = map_classes_to_indices(item["label"], 4, item["guide"])
    starts = starts_of(batch_of([*before, crop], item, device)["image"], SHAPE)
    assert_shares(starts, chances_of_starts(lists, ratios, SHAPE, SIZE))


def test_crops_carry_their_affines(device, before):
    item = {key: meta_tensor(array, OBLIQUE) for key, array in sample().items() if key in BOTH}
    steps = [*before, T.RandCropByPosNegLabeld(BOTH, "label", SIZE, num_samples=2)]
    batch = batch_of(steps, item, device, 3, meta=True)
    assert_same(batch["image"], batch_of(steps, item, device, 3)["image"])
    for values, affine, start in zip(
        batch["image"], batch["image"].affine, starts_of(batch["image"], SHAPE), strict=True
    ):
        assert_same_image(values, M.SpatialCrop(roi_start=start, roi_end=np.add(start, SIZE))(item["image"]), 0, affine)


def test_centres_follow_a_label_that_a_warp_has_moved(device):
    label = np.zeros((1, 16, 15, 14), np.float32)
    label[0, 3:6, 9:12, 4:7] = 1
    warp = T.RandAffined(BOTH, prob=0.7, rotate_range=(3, 3, 3), mode="nearest", padding_mode="zeros")
    crop = T.RandCropByPosNegLabeld(BOTH, "label", 1, neg=0, num_samples=3)
    batch = batch_of([warp, crop], {"image": label * 2.5, "label": label}, device, 10)
    assert (batch["label"] == 1).all() and (batch["image"] == 2.5).all()


def test_lists_of_centres_are_monais(device):
    item = sample()
    for build in (
        lambda T: T.FgBgToIndicesd("label", image_key="guide", image_threshold=0.2),
        lambda T: T.ClassesToIndicesd("label", num_classes=4, image_key="guide"),
        lambda T: T.ClassesToIndicesd("label", num_classes=4, max_samples_per_class=7),
    ):
        ours, theirs = apply(build(T), item, device), build(M)(item)
        assert list(ours) == list(theirs)
        for key in list(ours)[3:]:
            pairs = zip(ours[key], theirs[key], strict=True) if "cls" in key else [(ours[key], theirs[key])]
            for mine, expected in pairs:
                assert_same(mine, expected)


@pytest.mark.parametrize("most", [None, 5])
@pytest.mark.parametrize("form", ["bytes", "overlapping"])
def test_lists_of_many_classes_are_monais(form, most, device):
    label = volume((1, *SHAPE), dtype=np.uint8) % 9 if form == "bytes" else volume((3, *SHAPE)) > 0
    item = {"label": torch.from_numpy(label)}
    options = {"num_classes": 300, "max_samples_per_class": most}
    ours = apply(T.ClassesToIndicesd("label", **options), item, device)["label_cls_indices"]
    theirs = M.ClassesToIndicesd("label", **options)({"label": item["label"].float()})["label_cls_indices"]
    assert_identical([numpy(listed) for listed in ours], [numpy(listed) for listed in theirs])


def test_lists_of_classes_take_no_room_for_each_class(tmp_path):
    label = volume((1, 32, 32, 32), dtype=np.uint8)
    steps = [T.ClassesToIndicesd("label", num_classes=100)]
    dataset = gpuload.PersistentDataset([{"label": label}], steps, tmp_path, progress=False)
    assert sum(map(len, dataset[0]["label_cls_indices"])) == label.size
    assert dataset.cache.stats().disk_bytes < 3 * label.size


def test_array_forms_take_arrays_and_lists():
    image, label, guide = sample().values()
    lists = T.FgBgToIndices()(label, guide)
    assert_identical([numpy(listed) for listed in lists], M.FgBgToIndices()(label, guide))
    by_class = T.ClassesToIndices(4)(label)
    assert_identical([numpy(listed) for listed in by_class], M.ClassesToIndices(4)(label))

    crop = T.RandCropByPosNegLabel(SIZE, num_samples=5)
    from_label = crop.set_random_state(1)(image, label, guide)
    assert_identical(crop.set_random_state(1)(image, fg_indices=lists[0], bg_indices=lists[1]), from_label)
    crop = T.RandCropByLabelClasses(SIZE, (1, 1, 0, 1), num_classes=4, num_samples=5)
    assert_identical(crop.set_random_state(1)(image, indices=by_class), crop.set_random_state(1)(image, label))


def test_a_crop_uses_up_lists_and_draws_as_from_the_label(device):
    item = sample()
    for lister, crop, listed in (
        (
            T.FgBgToIndicesd("label", "_fg", "_bg"),
            T.RandCropByPosNegLabeld,
            {"fg_indices_key": "label_fg", "bg_indices_key": "label_bg"},
        ),
        (T.ClassesToIndicesd("label", "_all", 2), T.RandCropByLabelClassesd, {"indices_key": "label_all"}),
    ):
        counted = {"num_classes": 2} if "indices_key" in listed else {}
        plain = [T.Flipd("guide", ()), crop(BOTH, "label", SIZE, **counted)]
        datasets = [
            gpuload.CacheDataset([item], T.Compose(steps), progress=False, device=device)
            for steps in (plain, [lister, crop(BOTH, "label", SIZE, **listed)])
        ]
        loaders = [gpuload.DataLoader(dataset, batch_size=9, sampler=[0] * 9, seed=0) for dataset in datasets]
        assert_identical(*(next(iter(loader))["image"] for loader in loaders))
        assert set(next(iter(loaders[1]))) == set(item)
        assert len({loader.cache.stats().host_bytes + loader.cache.stats().vram_bytes for loader in loaders}) == 1


def test_lists_of_centres_pass_through_a_step_of_your_own():
    keys = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    steps = [T.FgBgToIndicesd("label"), dict.copy, T.RandCropByPosNegLabeld(BOTH, "label", 1, neg=0, **keys)]
    batch = batch_of(steps, sample(), "cpu", 6)
    assert batch["label"].all() and set(batch) == set(sample())


def test_few_centres_for_each_class(before):
    item = sample()
    crop = T.RandCropByLabelClassesd(BOTH, "label", 1, (1, 1), 2, 8, max_samples_per_class=3)
    lists = map_classes_to_indices(item["label"], 2, max_samples_per_class=3)
    starts = starts_of(batch_of([*before, crop], item, "cpu", 40)["image"], SHAPE)
    assert_shares(starts, chances_of_starts(lists, (1, 1), SHAPE, (1, 1, 1)))


@pytest.mark.parametrize("kind", ["positive", "negative", "zero"])
def test_weighted_crop_draws_as_monai_does(device, kind):
    shape, size = (6, 3, 7), (3, 4, 4)
    weights = {
        "positive": volume((2, *shape)).clip(0),
        "negative": volume((2, *shape)),
        "zero": np.zeros((2, *shape), np.float32),
    }[kind]
    batch = batch_of([T.RandWeightedCropd("image", "w", size, 4)], {"image": numbered(shape), "w": weights}, device)
    theirs = M.RandWeightedCrop(size, 4).set_random_state(0)
    assert batch["image"].shape[1:] == theirs(numbered(shape), weights.copy())[0].shape

    # An even sweep of MONAI's uniform numbers gives each centre's exact share.
    class Sweep:
        random = staticmethod(lambda count: (np.arange(count) + 0.5) / count)
        randint = staticmethod(lambda low, high, size: low + np.arange(size) * (high - low) // size)

    centres = M.utils.weighted_patch_samples(size, weights[0].copy(), 9000, Sweep)
    chances = Counter(tuple(np.maximum(centre - np.floor_divide(size, 2), 0).tolist()) for centre in centres)
    assert_shares(starts_of(batch["image"], shape), chances)


def files(folder, label, image_affine=None, label_affine=None):
    image = save_nifti(folder / "scan.nii.gz", volume(SHAPE), image_affine)
    return {"image": image, "label": save_nifti(folder / "mask.nii.gz", label.astype(np.uint8), label_affine)}


def loaded(*steps):
    return T.Compose([T.LoadImaged(BOTH), T.EnsureChannelFirstd(BOTH), *steps])


def test_a_label_without_foreground_gives_background_crops_and_one_warning(tmp_path, device):
    recipe = loaded(T.RandCropByPosNegLabeld(BOTH, "label", SIZE, pos=1, neg=0))
    dataset = gpuload.Dataset([files(tmp_path, np.zeros(SHAPE))], recipe, device=device)
    with pytest.warns(UserWarning, match="mask.nii.gz.*no foreground") as caught:
        batches = [batch for loader in [gpuload.DataLoader(dataset)] for _ in range(3) for batch in loader]
    assert len(caught) == 1 and [batch["label"].shape for batch in batches] == [(1, 1, *SIZE)] * 3


def test_absent_classes_are_pointed_out_unless_silenced(tmp_path):
    item = files(tmp_path, sample()["label"][0])
    with pytest.warns(UserWarning, match=r"mask.nii.gz.*classes \[2\]"):
        apply(loaded(T.RandCropByLabelClassesd(BOTH, "label", SIZE, num_classes=4)), item, "cpu")
    with warnings.catch_warnings(action="error", category=UserWarning):
        apply(loaded(T.RandCropByLabelClassesd(BOTH, "label", SIZE, num_classes=4, warn=False)), item, "cpu")


@pytest.mark.parametrize(
    ("crop", "cause"),
    [
        (T.RandCropByPosNegLabeld(BOTH, "label", (8, 3, 3)), r"\(7, 6, 11\).*\(8, 3, 3\).*SpatialPadd"),
        (T.RandCropByLabelClassesd(BOTH, "label", SIZE), "num_classes"),
        (T.RandCropByLabelClassesd(BOTH, "label", SIZE, (1, 1), 4), "4 classes, but ratios has 2"),
        (T.RandCropByLabelClassesd(BOTH, "label", SIZE, (0, 0, 1), 3), "no voxel that could be"),
    ],
)
def test_a_label_that_cannot_be_cropped_fails_the_fill(tmp_path, crop, cause):
    dataset = gpuload.CacheDataset([files(tmp_path, sample()["label"][0])], loaded(crop), progress=False, device="cpu")
    with pytest.raises(gpuload.DataError, match=f"mask.nii.gz.*{cause}"):
        dataset.cache.fill()


def test_allow_smaller_keeps_a_short_axis_whole(device, before):
    crop = T.RandCropByPosNegLabeld(BOTH, "label", (9, 3, -1), allow_smaller=True)
    assert batch_of([*before, crop], sample(), device, 2)["image"].shape == (2, 1, 7, 3, 11)


def test_an_index_outside_the_image_is_refused():
    with pytest.raises(gpuload.DataError, match="lies outside"):
        T.RandCropByPosNegLabel(2)(volume((1, 4, 4)), fg_indices=torch.tensor([16]), bg_indices=[0])


@pytest.mark.parametrize(
    "crop",
    [
        T.RandCropByPosNegLabeld(BOTH, "label", SIZE),
        T.RandWeightedCropd(BOTH, "image", SIZE),
        T.RandSpatialCropd(BOTH, SIZE),
        T.RandSpatialCropSamplesd(BOTH, SIZE, 2),
        T.CenterSpatialCropd(BOTH, SIZE),
        T.CropForegroundd(BOTH, "image"),
    ],
    ids=lambda crop: crop.name,
)
def test_image_and_label_must_share_a_grid(tmp_path, crop):
    label = sample()["label"][0]

    def shifted(voxels):
        return files(tmp_path, label, OBLIQUE, OBLIQUE @ M.utils.create_translate(3, [0, voxels, 0]))

    draws(loaded(crop), shifted(0.05), "cpu", 1)
    with pytest.raises(
        gpuload.DataError, match=r"(?s)(mask.nii.gz.*scan|scan.nii.gz.*mask).nii.gz.*grids differ.*affine.*affine"
    ):
        draws(loaded(crop), shifted(0.2), "cpu", 1)
    with pytest.raises(gpuload.DataError, match=r"(?s)(?=.*\(7, 6, 11\))(?=.*\(7, 6, 10\))"):
        draws(loaded(crop), files(tmp_path, label[..., 1:]), "cpu", 1)
