"""Batches are ready on the caller's stream, and that stream is never waited for."""

from itertools import chain, repeat

import monai
import pytest
import torch

import gpuload
from tests.backend.loading import TIERS, light_steps, loader_of, trained_on
from tests.cuda_stand_in.plugin import HAS_REAL_GPU
from tests.support import assert_identical

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def wanted(files):
    return [image.cpu() for image in trained_on(loader_of(files, "vram"), 6)]


@pytest.mark.parametrize("tier", TIERS)
def test_a_slow_consumer_that_changes_streams_and_keeps_some_batches(files, wanted, tmp_path, tier):
    loader, seen = loader_of(files, tier, tmp_path), []
    streams, busy = [torch.cuda.Stream(), torch.cuda.Stream()], torch.ones([4096 if HAS_REAL_GPU else 1] * 2).cuda()
    for _ in range(6):
        batches = iter(loader)
        for step in range(len(loader)):
            with torch.cuda.stream(streams[step % 2]):
                batch = next(batches)
                busy @ busy  # the host runs far ahead of this
                seen.append(batch["image"] if len(seen) % 3 else batch["image"] + 0 * batch["id"].sum())
                del batch
    loader.cache.set_budget(vram=0, host=0)
    torch.cuda.synchronize()
    assert_identical(seen, wanted)


def trained_without_waits(gpu, loader, epochs):
    """The first batch may wait, once, for work on the tensors that the data list or the recipe holds."""
    batches = chain.from_iterable(repeat(loader, epochs))
    first = next(batches)["image"] * 1
    with gpu.never_waiting():
        return [first, *(batch["image"] * 1 for batch in batches)]


@pytest.mark.parametrize("tier", TIERS)
def test_the_training_stream_is_never_waited_for(gpu, files, wanted, tmp_path, tier):
    assert_identical(trained_without_waits(gpu, loader_of(files, tier, tmp_path), 6), wanted)


@pytest.mark.parametrize("options", [{}, {"vram_budget": 0}, {"meta": False}], ids=str)
def test_nor_by_a_wrapped_loader(gpu, files, options):
    steps = monai.transforms.Compose(light_steps(monai.transforms))
    theirs = monai.data.DataLoader(monai.data.Dataset(files, steps), batch_size=2)
    assert all(image.is_cuda for image in trained_without_waits(gpu, gpuload.wrap(theirs, **options), 4))


def test_nor_by_a_loader_that_is_only_passed_through(gpu):
    theirs = torch.utils.data.DataLoader([{"image": torch.rand(1, 200, 200)}] * 8, 2)
    assert all(image.is_cuda for image in trained_without_waits(gpu, gpuload.wrap(theirs, cache=False), 2))


def test_nor_by_the_profiler_until_it_reports(gpu, files):
    with gpuload.profile(loader_of(files, "default")) as profiled:
        trained_without_waits(gpu, profiled, 4)
    assert "CUDA stand-in" in str(profiled.report)


def test_batches_from_vram_never_synchronise_at_all(files):
    batches = iter(loader_of(files, "vram"))
    next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("tier", TIERS)
def test_the_fill_of_deterministic_algorithms_comes_before_every_write(files, wanted, tmp_path, tier):
    torch.use_deterministic_algorithms(True)
    try:
        assert_identical(trained_on(loader_of(files, tier, tmp_path), 6), wanted)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_cache_that_is_filled_in_inference_mode_serves_training(files, wanted):
    loader = loader_of(files, "vram")
    with torch.inference_mode():
        seen = trained_on(loader, 2)
    seen += trained_on(loader, 2)
    loader.cache.set_budget(vram=0)
    assert_identical(seen + trained_on(loader, 2), wanted)
