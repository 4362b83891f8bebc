"""OneOf over steps that make several crops of a sample."""

import numpy as np
import pytest

import gpuload
from gpuload import transforms as T
from gpuload.primitives.program import Program
from tests.support import assert_same, draws, meta_tensor, numpy
from tests.transforms.spatial.oracle import BOTH, assert_shares, numbered, starts_of

SHAPE = (30, 26, 22)
CORNER = (20, 4, 12)


def item():
    label = np.zeros((1, *SHAPE), np.uint8)
    label[(0, *CORNER)] = 1
    return {"image": meta_tensor(numbered(SHAPE)), "label": meta_tensor(label)}


def guided(count):
    return T.RandCropByPosNegLabeld(BOTH, "label", 4, pos=1, neg=0, num_samples=count)


def loader(transform, device, **options):
    dataset = gpuload.CacheDataset([item()], transform, progress=False, device=device, **options)
    return gpuload.DataLoader(dataset, batch_size=5, sampler=(0,) * 200, seed=0)


def test_each_sample_takes_one_branch_with_its_number_of_crops(device):
    step = T.OneOf([guided(2), T.RandSpatialCropSamplesd(BOTH, 4, 3)], weights=(1, 3))
    counts = []
    for batch in loader(step, device):
        starts = starts_of(batch["image"], SHAPE)
        for crop, label, start in zip(batch["image"], batch["label"], starts, strict=True):
            box = (slice(None), *(slice(first, first + 4) for first in start))
            assert_same(crop, item()["image"][box])
            assert_same(label, item()["label"][box])
        while starts:
            counts.append(2 if starts[:2] == [(18, 2, 10)] * 2 else 3)
            del starts[: counts[-1]]
    assert len(counts) == 200
    assert_shares(counts, {2: 1, 3: 3})


def test_only_the_patches_are_read_and_all_batches_are_planned_together(device, monkeypatch):
    batches = loader(T.Compose([T.OneOf([guided(2), guided(1), T.RandSpatialCropSamplesd(BOTH, 4, 2)])]), device)
    list(batches)
    work, add = [], Program.add

    def counted(program, entry, sink, batch, extent, voxels, *rest):
        work.append(int(voxels.max()))
        add(program, entry, sink, batch, extent, voxels, *rest)

    monkeypatch.setattr(Program, "add", counted)
    batches.set_epoch(7)
    assert len(list(batches)) == 40
    assert 0 < len(work) < 40 and max(work) < np.prod(SHAPE) / 8


def test_branches_with_other_steps_keep_their_values_and_affines(device):
    flipped = T.Compose(
        [guided(1), T.Flipd(BOTH, 0), T.ShiftIntensityd("image", 0.25), T.NormalizeIntensityd("image", 0, 2)]
    )
    nested = T.OneOf([guided(2), T.RandSpatialCropSamplesd(BOTH, 4, 1)])
    batch = draws(T.Compose([T.OneOf([flipped, nested]), T.ShiftIntensityd("image", 1)]), item(), device, 30)
    metas, signs = gpuload.metadata(batch["image"]), set()
    for crop, meta in zip(batch["image"], metas, strict=True):
        read = (meta.affine[:3, :3] @ np.indices((4, 4, 4)).reshape(3, -1) + meta.affine[:3, 3:]).round().astype(int)
        values = numbered(SHAPE)[0][tuple(read)].reshape(1, 4, 4, 4)
        assert_same(crop, ((values + 0.25) / 2 if meta.affine[0, 0] < 0 else values) + 1)
        signs.add(meta.affine[0, 0])
    assert signs == {-1, 1}


def test_branches_that_give_different_forms_are_traced_apart():
    step = T.OneOf([guided(2), T.RandSpatialCropd(BOTH, 4)]).set_random_state(0)
    assert {type(step(item())) for _ in range(12)} == {list, dict}
    copies = T.OneOf([T.RepeatChanneld("image", 2), T.RepeatChanneld("image", 3)])
    dataset = gpuload.CacheDataset([item()], copies, progress=False, device="cpu")
    [batch] = gpuload.DataLoader(dataset, batch_size=12, sampler=[0] * 12, seed=0, collate_fn=list)
    assert {len(sample["image"]) for sample in batch} == {2, 3}


@pytest.mark.cuda
def test_the_tier_does_not_show():
    step = T.OneOf([T.Compose([guided(2), T.RandRotated("image", 0.3, prob=1)]), T.RandSpatialCropSamplesd(BOTH, 4, 1)])
    near, far = (next(iter(loader(step, "cuda", vram_budget=budget))) for budget in ("100MB", 0))
    assert np.array_equal(numpy(near["image"]), numpy(far["image"]))
