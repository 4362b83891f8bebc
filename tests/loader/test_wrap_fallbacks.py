"""Steps that stay Python under `wrap`, and when the original's workers are kept for them."""

import os

import monai.data as D
import monai.transforms as M
import numpy as np
import pytest
import torch

import gpuload
from tests.loader.wrapping import Counted, is_translated, on_cpu
from tests.support import save_nifti, volume, write_scans
from tests.wrapping import BOTH, assert_alike, head


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), 5)


@pytest.mark.parametrize("cached", [1, 5], ids=["no channel axis yet", "after the head"])
def test_a_step_right_after_a_filled_cache_gets_metatensors(files, cached):
    steps = head()
    recipe = M.Compose([*steps[:cached], Counted("image").__call__, *steps[cached:]])
    loader = D.DataLoader(D.CacheDataset(files, recipe, progress=False))
    assert_alike(list(on_cpu(loader)), list(loader))


@pytest.mark.parametrize(
    ("dataset", "mark", "calls"),
    [
        (D.Dataset, lambda step: step, 10),
        (D.Dataset, gpuload.deterministic, 5),
        (lambda *given: D.CacheDataset(*given, cache_rate=0), lambda step: step, 10),
        (lambda *given: D.CacheDataset(*given, runtime_cache=True), lambda step: step, 5),
        (lambda *given: D.CacheDataset(*given, cache_rate=0), lambda step: step.__call__, 10),
    ],
    ids=["plain dataset", "marked", "cache_rate=0", "caching dataset", "bare function"],
)
def test_an_unknown_step_is_cached_only_where_that_is_safe(files, caplog, dataset, mark, calls, device):
    step = Counted("image")
    loader = D.DataLoader(dataset(files, M.Compose([*head(), mark(step), M.RandFlipd(BOTH, 1.0, 0)])))
    wrapped = on_cpu(loader, host_budget="1GB", device=device)
    ours = [list(wrapped) for _ in range(2)]
    assert len(step.given) == calls
    assert len(wrapped.plan.fallbacks) == 1
    assert ("gpuload.deterministic" in caplog.text) == (calls == 10)
    seen, step.given = set(step.given), []
    assert_alike(ours[1], list(loader))
    assert seen == set(step.given)


def test_a_step_gets_numpy_and_plain_tensors_where_it_did(files):
    def types(data):
        return {**data, "types": f"{type(data['image'])} {type(data['label'])}"}

    recipe = M.Compose([*head(), M.EnsureTyped("image", "numpy"), M.EnsureTyped("label", track_meta=False), types])
    loader = D.DataLoader(D.Dataset(files, recipe))
    assert_alike(list(on_cpu(loader)), list(loader))


def test_geometry_that_a_step_changes_or_drops_goes_on_as_in_monai(files):
    def stretch(data):
        data["image"].affine = data["image"].affine @ torch.diag(torch.tensor([2.0, 1, 1, 1]).double())
        return {**data, "label": data["label"].numpy()}

    steps = head()
    loader = D.DataLoader(D.Dataset(files, M.Compose([*steps[:2], stretch, steps[2], M.Spacingd(BOTH, 1.3)])))
    with pytest.warns(UserWarning):
        assert_alike(list(on_cpu(loader)), list(loader))


@pytest.mark.parametrize("shape", [(7, 8, 9), (7, 8, 9, 2)])
def test_another_reader_runs_as_it_is_and_is_cached(tmp_path, shape):
    files = [{"image": save_nifti(tmp_path / "scan.nii", volume(shape), np.diag([-2.0, 1, 3, 1]))}]
    files += [{"image": save_nifti(tmp_path / f"{index}.nii", volume(shape, index))} for index in (1, 2)]
    steps = [M.LoadImaged("image", as_closest_canonical=True), M.EnsureChannelFirstd("image"), M.Spacingd("image", 1.7)]
    loader = D.DataLoader(D.Dataset(files, M.Compose(steps)))
    wrapped = on_cpu(loader, cache_dir=tmp_path / "cache")
    assert_alike(list(wrapped), list(loader))
    assert [fallback.split(":")[0] for fallback in wrapped.plan.fallbacks] == ["LoadImaged"]
    assert wrapped.cache.stats().disk_items == 3
    again = on_cpu(loader, cache_dir=tmp_path / "cache")
    assert_alike(list(again), list(loader))
    assert again.cache.stats().decoded == 1  # to check that the step still gives the same


def test_dicom_is_what_monais_reader_gives(shared):
    recipe = M.Compose([M.LoadImaged("image"), M.EnsureChannelFirstd("image"), M.ScaleIntensityd("image")])
    loader = D.DataLoader(D.Dataset([{"image": str(shared / "data/dicom/CT_small.dcm")}], recipe))
    assert_alike(list(on_cpu(loader)), list(loader))


def opaque(data):
    """No compiler can read this."""
    return {**data, "process": os.getpid()}


@pytest.mark.parametrize(
    ("steps", "options", "loader_options", "keeps"),
    [
        ([opaque], {}, {"num_workers": 1}, True),
        ([opaque], {}, {}, False),
        ([opaque], {"cache": True}, {"num_workers": 1}, False),
        ([gpuload.deterministic(opaque)], {}, {"num_workers": 1}, False),
        ([], {"transform": opaque}, {"num_workers": 1}, False),
        ([], {}, {"num_workers": 1, "collate_fn": lambda items: D.list_data_collate(items)}, True),
    ],
    ids=["in every epoch", "no workers", "cache=True", "cached", "a further step", "collate_fn"],
)
def test_workers_are_kept_for_python_that_runs_in_every_epoch(files, caplog, steps, options, loader_options, keeps):
    loader = D.DataLoader(D.Dataset(files, M.Compose([*head(), *steps])), **loader_options)
    wrapped = on_cpu(loader, **options)
    assert ("in 1 worker" in str(wrapped.plan)) == keeps == ("cache=True" in caplog.text)
    assert_alike([batch["image"] for batch in wrapped], [batch["image"] for batch in loader])


def test_workers_are_kept_for_a_marked_step_if_nothing_is_cached(files):
    dataset = D.CacheDataset(files, M.Compose([*head(), gpuload.deterministic(opaque)]), cache_rate=0)
    assert not is_translated(gpuload.wrap(D.DataLoader(dataset, num_workers=1)))
    assert is_translated(gpuload.wrap(D.DataLoader(dataset, num_workers=1), host_budget="1GB"))


def test_an_error_in_a_step_arrives_with_the_file(files):
    def fail(data):
        raise KeyError("no such organ")

    with pytest.raises(KeyError, match="no such organ") as caught:
        list(gpuload.wrap(D.DataLoader(D.Dataset(files, M.Compose([*head(), fail])))))
    assert "image_0.nii.gz" in str(caught.value.__notes__)
