"""`gpuload.nnunet.loaders` beside nnU-Net's own loaders."""

import os
import pickle
import threading

import numpy as np
import pytest
import torch
from batchgenerators.dataloading.single_threaded_augmenter import SingleThreadedAugmenter
from batchgeneratorsv2.transforms.base.basic_transform import ImageOnlyTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerDA5 import nnUNetTrainerDA5
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoDA import nnUNetTrainerNoDA
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import nnUNetTrainerNoMirroring
from scipy import stats

import gpuload.nnunet
from gpuload.backend import get_device
from gpuload.interop import nnunet as adapter
from gpuload.nnunet.batches import Batches
from gpuload.nnunet.trainer import stock_loaders
from tests.nnunet.folders import case, configuration, dataset_for, trainer_for, write_dataset
from tests.support import assert_identical, volume
from tests.transforms.spatial.oracle import assert_shares


def first(batches, count):
    return [next(batches) for _ in range(count)]


def form(batch):
    targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
    tensors = [(type(tensor), tensor.shape, tensor.dtype) for tensor in (batch["data"], *targets)]
    return list(batch), type(batch["target"]), tensors, type(batch["keys"]), batch["keys"].shape


def measures(batches):
    """For each measure, its value in each patch, (batches, rows)."""
    image = torch.stack([batch["data"][:, 0] for batch in batches]).double()
    target = torch.stack([batch["target"][0] for batch in batches])
    label = target.sum(dim=2) if target.dtype == torch.bool else target[:, :, 0]
    axes, inside = tuple(range(2, image.ndim)), (label == 1) | (label == 2)
    found = {"mean": image.mean(axes), "deviation": image.std(axes), "peak": image.amax(axes)}
    found |= {f"count of {value}": (label == value).sum(axes) for value in (1, 2, 3)}
    for axis in axes:
        place = torch.arange(image.shape[axis]).reshape(-1, *[1] * (image.ndim - 1 - axis))
        found[f"position on {axis}"] = (inside * place).sum(axes) / inside.sum(axes).clamp(min=1)
        found[f"label edges on {axis}"] = (label.diff(dim=axis) != 0).sum(axes)
        found[f"roughness on {axis}"] = image.diff(dim=axis).abs().mean(axes)
    return {name: values.double().numpy().round(4) for name, values in found.items()}


@pytest.mark.parametrize(
    ("name", "labels"),
    [("2d", "classes"), ("3d_fullres", "classes"), ("3d_fullres", "regions"), ("3d_fullres", "ignore")],
)
def test_batches_agree_in_distribution(name, labels, root):
    """The last third of a batch's rows is forced and the rest is not, so they are compared apart."""
    write_dataset(root, labels)
    trainer = trainer_for(root, name)
    trainer.batch_size = 30
    for ours, theirs in zip(gpuload.nnunet.loaders(trainer), stock_loaders(trainer), strict=True):
        assert not ours.plan.fallbacks
        made, expected = first(ours, 60), first(theirs, 20)
        assert form(made[0]) == form(expected[0])
        assert_shares((key for batch in made for key in batch["keys"]), dict.fromkeys(theirs.indices, 1))
        made, expected = measures(made), measures(expected)
        chances = {
            (key, kind): stats.ks_2samp(made[key][:, rows], expected[key][:, rows], axis=None, method="asymp").pvalue
            for key in made
            for kind, rows in (("free", slice(20)), ("forced", slice(20, 30)))
        }
        assert min(chances.values()) > 0.01 / len(chances), chances


@pytest.mark.parametrize("labels", ["classes", "regions and ignore"])
def test_boxes_lie_where_nnunet_puts_them(labels, root):
    """The cases are small, so that both sides draw every likely corner many times."""
    write_dataset(root, labels)
    trainer = trainer_for(root)
    trainer.enable_deep_supervision = False
    loader = stock_loaders(trainer)[0]
    del loader.transforms.transforms[:]
    dataset = dataset_for(loader)
    for index, name in enumerate(loader.indices):
        batch = next(iter(gpuload.DataLoader(dataset, 1000, sampler=[index] * 1000, seed=index, meta=True)))
        corners = np.array([meta.records[0].details["corner"] for meta in gpuload.metadata(batch["image"])])
        image, _, _, properties = loader._data.load_case(name)
        for row in (0, 1):
            expected = np.array(
                [loader.get_bbox(image.shape[1:], row, properties["class_locations"])[0] for _ in range(5000)]
            )
            for ours, theirs in zip(corners[row::2].T, expected.T, strict=True):
                assert theirs.min() <= ours.min() and ours.max() <= theirs.max()
                assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-3


def foreground_at_the_centre(batches):
    """For each row, the share of the patches of the large case that have foreground at their centre."""
    centres = np.array([batch["target"][0][:, 0, 6, 8, 6].numpy() for batch in batches])
    is_large = np.array([batch["keys"] == "case_2" for batch in batches])
    return ((centres > 0) & is_large).sum(axis=0) / is_large.sum(axis=0)


def test_forcing_follows_the_trainer_and_every_rank_draws_from_all_cases(root):
    write_dataset(root)
    keys = []
    by_chance = (case(2)[1][0, 6:-5, 8:-7, 6:-5] > 0).mean()  # over the centres that a free patch can have
    for rank, (share, by_coin) in enumerate([(0, False), (1, False), (0.5, True)]):
        trainer = trainer_for(root, kind=nnUNetTrainerNoDA)
        trainer.local_rank = rank
        trainer.oversample_foreground_percent, trainer.probabilistic_oversampling = share, by_coin
        batches = first(gpuload.nnunet.loaders(trainer, seed=0)[0], 1000)
        np.testing.assert_allclose(foreground_at_the_centre(batches), share + (1 - share) * by_chance, atol=0.12)
        keys.append(tuple(key for batch in batches for key in batch["keys"]))
    assert len(set(keys)) == 3 and all(len(set(of_rank)) == 5 for of_rank in keys)


def test_formats_and_tiers_give_the_same_batches_and_leave_the_folder_alone(root, monkeypatch, device):
    def batches(place, npz=False, **options):
        monkeypatch.setenv("nnUNet_preprocessed", str(place / "preprocessed"))
        folder = write_dataset(place, npz=npz).parent
        before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
        made = Batches(stock_loaders(trainer_for(place))[0], device=device, seed=3, **options)
        found = first(made, 12)
        made.close()
        assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
        return found

    expected, nothing = batches(root / "vram", vram_budget="10MB"), {"vram_budget": 0, "host_budget": 0}
    assert_identical(batches(root / "npz", npz=True, vram_budget="10MB"), expected)
    assert_identical(batches(root / "host", vram_budget=0), expected)
    assert_identical(batches(root / "uncached", **nothing), expected)
    assert_identical(batches(root / "disk", **nothing, cache_dir=root / "cache"), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("vram_budget", ["10MB", 0])
def test_the_box_is_never_copied_and_the_loop_never_waits(vram_budget, root, gpu, monkeypatch):
    """A case in VRAM needs no buffer larger than the batch. From host memory, little more than the patch is staged."""
    large = volume((1, 56, 56, 56)), np.ones((1, 56, 56, 56), np.int16)
    write_dataset(root, cases=[large] * 6, fullres=configuration([32] * 3, [[1] * 3, [2] * 3], 2, [False]))
    loader = stock_loaders(trainer_for(root))[0]
    loader.indices = loader.indices[:1]
    del loader.transforms.transforms[1:]  # all but the warp
    batches = Batches(loader, device="cuda", vram_budget=vram_budget, seed=0)
    device, sizes, largest = get_device("cuda"), [], []
    empty = device.empty
    monkeypatch.setattr(device, "empty", lambda *given: sizes.append((made := empty(*given)).nbytes) or made)
    with gpu.never_waiting():
        for _ in range(20):
            batch_bytes = next(batches)["data"].nbytes
            largest.append(max(sizes))
            sizes.clear()
    box_bytes = 4 * loader.batch_size * np.prod(loader.patch_size)
    assert box_bytes > 3 * batch_bytes
    if vram_budget:
        assert max(largest) == batch_bytes
    else:
        # Packed cases move in bricks of 8 voxels a side, and a batch with no warped row needs 5 of them on each axis.
        assert min(largest) < 4 * loader.batch_size * 41**3 and np.mean(largest) < box_bytes


def test_an_npz_folder_is_not_unpacked(root):
    folder = write_dataset(root, npz=True)
    trainer = trainer_for(root)
    gpuload.nnunet.loaders(trainer)
    trainer.dataset_class.unpack_dataset(str(folder), num_processes=1)
    assert not list(folder.glob("*.npy"))


def test_the_two_loaders_share_a_budget_and_closing_frees_it(root):
    write_dataset(root)
    both = gpuload.nnunet.loaders(trainer_for(root, kind=nnUNetTrainerNoDA), vram_budget=140_000, host_budget=0)
    assert [batches.cache.stats().vram_budget for batches in both] == [100_000, 40_000]
    assert both[0].cache.stats().vram_items
    both[0]._finish()
    assert not both[0].cache.stats().vram_items
    with pytest.raises(RuntimeError, match="closed"):
        next(both[0])


def test_a_continued_run_does_not_repeat_its_first_batches(root):
    write_dataset(root)
    trainer, seen = trainer_for(root, kind=nnUNetTrainerNoDA), []
    for trainer.current_epoch in (0, 0, 50):
        seen.append(torch.stack([batch["data"] for batch in first(gpuload.nnunet.loaders(trainer, seed=1)[0], 3)]))
    assert seen[0].equal(seen[1]) and not seen[0].equal(seen[2])


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def wrong_shape(path):
    nnUNetDatasetBlosc2.save_seg(np.zeros((1, 3, 3, 3), np.int16), str(path.with_suffix("")))


def not_finite(path):
    nnUNetDatasetBlosc2.save_seg(np.full((1, 13, 18, 14), np.nan, np.float32), str(path.with_suffix("")))


def centres_outside(path):
    path.write_bytes(pickle.dumps({"class_locations": {1: np.array([[0, 99, 0, 0]])}}))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("case_2.b2nd", cut_short),
        ("case_2.npz", cut_short),
        ("case_2.pkl", cut_short),
        ("case_2.pkl", centres_outside),
        ("case_2_seg.b2nd", os.remove),
        ("case_2_seg.b2nd", wrong_shape),
        ("case_5.b2nd", not_finite),
    ],
)
def test_a_damaged_case_is_named_before_training_starts(name, damage, root):
    damage(write_dataset(root, npz=name.endswith("npz")) / name)
    with pytest.raises(gpuload.DataError, match=name):
        gpuload.nnunet.loaders(trainer_for(root, kind=nnUNetTrainerNoDA))


def test_variants_mean_what_they_say(root):
    write_dataset(root)

    def plan(kind):
        return str(gpuload.nnunet.loaders(trainer_for(root, kind=kind))[0].plan)

    assert all(step in plan(nnUNetTrainer) for step in ("Rotate", "Gamma", "Mirror"))
    assert not any(step in plan(nnUNetTrainerNoDA) for step in ("Rotate", "Gamma", "Mirror"))
    assert "Gamma" in plan(nnUNetTrainerNoMirroring) and "Mirror" not in plan(nnUNetTrainerNoMirroring)


@pytest.mark.parametrize(
    ("name", "kind", "lacking"),
    [
        ("3d_cascade_fullres", nnUNetTrainer, ["ApplyRandomBinaryOperator", "RemoveRandomConnectedComponent"]),
        ("2d", nnUNetTrainerDA5, ["MedianFilter", "BlankRectangle", "LocalGamma", "Sharpening"]),
    ],
)
def test_stock_recipes_with_steps_that_have_no_kernel(name, kind, lacking, root):
    write_dataset(root)
    trainer = trainer_for(root, name, kind)
    for ours, theirs in zip(gpuload.nnunet.loaders(trainer), stock_loaders(trainer), strict=True):
        assert all(form(batch) == form(next(theirs)) for batch in first(ours, 10))
    [log] = (root / "results").rglob("training_log*")
    assert all(step in log.read_text() for step in lacking)


class Stamp(ImageOnlyTransform):
    """Writes 100 into the first voxel, by way of NumPy."""

    def __init__(self, calls):
        self.note = lambda: calls.append(threading.current_thread().name)

    def _apply_to_image(self, img, **params):
        self.note()
        img.numpy()[0, 0, 0, 0] = 100
        return img


@pytest.mark.parametrize("threads", [0, 3])
def test_a_step_without_a_kernel_runs_only_on_the_samples_that_drew_it(threads, root, monkeypatch, device):
    write_dataset(root)
    monkeypatch.setattr("gpuload.nnunet.batches.get_allowed_n_proc_DA", lambda: threads)
    loader, calls = stock_loaders(trainer_for(root))[1], []
    loader.transforms.transforms.insert(0, RandomTransform(Stamp(calls), 0.25))
    runs = []
    for _ in range(2):
        batches = Batches(loader, device=device, seed=0)
        assert batches.plan.fallbacks == [
            "Stamp: gpuload has no kernel for it here, so it runs as it is on the CPU, for 25% of the samples"
        ]
        calls.clear()
        runs.append(first(batches, 100))
        batches.close()
    assert_identical(*runs)
    stamped = torch.cat([batch["data"][:, 0, 0, 0, 0] == 100 for batch in runs[0]])
    assert_shares(stamped.tolist(), {True: 1, False: 3})
    assert abs(len(calls) - stamped.sum()) <= 2 * threads
    assert (threading.current_thread().name in calls) == (threads == 0)


@pytest.mark.cuda
def test_threads_do_not_wait_for_the_training_step(root, monkeypatch, gpu):
    write_dataset(root)
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    loader = stock_loaders(trainer_for(root))[1]
    loader.transforms.transforms.insert(0, Stamp([]))
    batches = Batches(loader, device="cuda")
    with gpu.never_waiting():
        made = first(batches, 12)
    assert all((batch["data"][:, 0, 0, 0, 0] == 100).all() for batch in made)
    batches.close()


class Darker(GammaTransform):
    def _apply_to_image(self, img, **params):
        return img * 0 - 1


def test_subclasses_and_other_arguments_are_not_guessed_at(root):
    write_dataset(root)
    loader = stock_loaders(trainer_for(root, "thin"))[0]
    steps = loader.transforms.transforms
    steps[1].p_elastic_deform = 1
    drawn_by_a_function = GammaTransform(lambda **_: 2.0, 0, False, 1, 1)
    loader.transforms = ComposeTransforms([*steps[:3], drawn_by_a_function, Darker(1, 0, False, 1, 1), *steps[-2:]])
    batches = Batches(loader, device="cpu")
    reasons = dict(line.split(": ", 1) for line in batches.plan.fallbacks)
    assert "p_elastic_deform=1" in reasons["SpatialTransform"] and "gamma=" in reasons["GammaTransform"]
    batch = next(batches)
    assert form(batch) == form(next(loader)) and (batch["data"] == -1).all()


class OwnReader(nnUNetDatasetBlosc2):
    def load_case(self, identifier):
        return super().load_case(identifier)


@pytest.mark.parametrize("cause", ["version", "dataset"])
def test_what_gpuload_does_not_know_keeps_nnunets_loaders(cause, root, monkeypatch):
    write_dataset(root)
    trainer = trainer_for(root)
    if cause == "version":
        monkeypatch.setitem(adapter.KNOWN_VERSIONS, "batchgeneratorsv2", "0.0.1")
    else:
        trainer.dataset_class = OwnReader
    assert all(type(loader) is SingleThreadedAugmenter for loader in gpuload.nnunet.loaders(trainer))
    [log] = (root / "results").rglob("training_log*")
    assert ("knows batchgeneratorsv2 0.0.1" if cause == "version" else "OwnReader has a load_case") in log.read_text()


WORKERS = ("training workers", "validation workers")


@pytest.fixture
def workers(monkeypatch):
    """nnU-Net may start two workers. Its loaders are stood in for, so that none starts."""
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    monkeypatch.setattr(nnUNetTrainer, "get_dataloaders", lambda _: WORKERS)


class WithCpuStep(nnUNetTrainerNoDA):
    @staticmethod
    def get_training_transforms(*arguments, **named):
        recipe = nnUNetTrainerNoDA.get_training_transforms(*arguments, **named)
        return ComposeTransforms([RandomTransform(GammaTransform(2, 0.5, False, 1, 1), 0.25), recipe])


def log_of(trainer):
    with open(trainer.log_file) as file:
        return file.read()


def test_workers_are_kept_for_cases_that_no_tier_holds(root, workers):
    folder = write_dataset(root, npz=True)
    trainer = trainer_for(root, kind=nnUNetTrainerNoDA)
    assert gpuload.nnunet.loaders(trainer, host_budget=50_000) == WORKERS
    assert "of 5 cases" in log_of(trainer) and "gpuload makes" not in log_of(trainer)
    assert trainer.dataset_class is infer_dataset_class(str(folder))  # so the workers get their unpacked files
    for options in ({}, {"host_budget": 50_000, "cache_dir": root / "cache"}):
        assert all(isinstance(made, Batches) for made in gpuload.nnunet.loaders(trainer, **options))


def test_workers_are_kept_for_a_cpu_step_in_2d(root, workers):
    write_dataset(root)
    trainer = trainer_for(root, "2d", WithCpuStep)
    assert gpuload.nnunet.loaders(trainer) == WORKERS and "GammaTransform" in log_of(trainer)
    assert all(isinstance(made, Batches) for made in gpuload.nnunet.loaders(trainer_for(root, kind=WithCpuStep)))


@pytest.mark.cuda
def test_workers_are_kept_where_threads_would_fill_the_card(root, workers, gpu, monkeypatch):
    write_dataset(root)
    batches = Batches(stock_loaders(trainer_for(root, kind=WithCpuStep))[0], device="cuda")
    batch, device = next(batches), get_device("cuda")
    size, memory = sum(tensor.nbytes for tensor in (batch["data"], *batch["target"])), device.memory()
    for card, is_too_small in ((41 * size, False), (39 * size, True)):
        with monkeypatch.context() as patch:
            patch.setattr(device, "memory", lambda card=card: memory._replace(total=card))
            assert ("of VRAM" in str(batches.why_workers_are_better())) == is_too_small
    batches.close()
