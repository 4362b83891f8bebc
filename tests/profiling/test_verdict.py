"""Each loop is built to have one bottleneck. The clock is the test's own, so the machine's load does not matter."""

import re
from contextlib import contextmanager
from types import SimpleNamespace

import monai
import pytest
import torch

import gpuload
from gpuload import transforms as T
from gpuload.core import stages
from gpuload.core.sizes import Budget
from gpuload.profiling import verdict
from tests.profiling.stand_ins import Slow, Time
from tests.support import scan_head, write_scans

BOTH = ("image", "label")


@pytest.fixture
def time(monkeypatch):
    """Moves by a microsecond when it is read, a millisecond in every stage, and what the test spends."""
    time = Time(monkeypatch, per_look=1e-6)
    time.costs = {}

    @contextmanager
    def charge(stage, _):
        yield
        time.spend(time.costs.get(stage, 0.001))
        if stage in ("fill", "wait for workers"):
            time.wait_for_workers()

    time.charge = charge
    return time


@pytest.fixture
def run(time):
    def run(loader, step=0.0, epochs=2):
        with gpuload.profile(loader, device="cpu") as profiled:
            stages.listeners.append(time.charge)
            try:
                for _ in range(epochs):
                    for _ in profiled:
                        time.spend(step)
            finally:
                stages.listeners.remove(time.charge)
        return profiled.report

    return run


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), 8)


def crop(T=T):
    return T.RandSpatialCropd(BOTH, (8, 8, 8), random_size=False)


def cached(files, steps=None, device="cpu", **options):
    dataset = gpuload.CacheDataset(files, steps or [*scan_head(T), crop()], progress=False, device=device, **options)
    return gpuload.DataLoader(dataset, 2)


def test_a_slow_step_clears_the_loader(run, files):
    report = run(cached(files), step=1)
    assert list(report.findings) == ["not the loader"]
    assert report.verdict.startswith("the loader is not the bottleneck")


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_budget_that_it_names_does_hold_them_all(run, files, device, on_disk, tmp_path):
    folder = {"cache_dir": tmp_path} if on_disk else {}
    report = run(cached(files, device=device, vram_budget=0, host_budget="150kB", **folder))
    origin = "come from disk" if on_disk else "are rebuilt from their source"
    share, name, size = re.search(
        rf"(\d+)% of samples {origin}; (\w+)='(.*)' would hold them all", report.verdict
    ).groups()
    assert 40 < int(share) < 90
    assert name == ("host_budget" if device == "cpu" else "vram_budget")
    mended = cached(files, device=device, **{"vram_budget": 0, "host_budget": 0, name: size})
    assert "tier" not in run(mended).findings
    assert mended.cache.stats().vram_bytes + mended.cache.stats().host_bytes > Budget.parse(size, "").amount / 1.6


def test_host_memory_is_slow_only_beside_a_gpu(run, files, device):
    report = run(cached(files, device=device, vram_budget=0))
    assert ("100% of samples come from host memory; vram_budget=" in report.verdict) == (device != "cpu")


def test_a_budget_that_cannot_be_had_is_not_advised(run, files, monkeypatch):
    monkeypatch.setattr(verdict, "ram", lambda: (0, 0))
    assert "more than is free; a cache_dir would" in run(cached(files, host_budget="150kB")).verdict


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"cache_rate": 0}, "a CacheDataset with a cache_rate above 0"),
        ({"cache_rate": 0.5}, "keeps only 4 of 8"),
        ({"runtime_cache": True}, "was still filling"),
        ({"host_budget": 0}, "the budgets hold none"),
    ],
)
def test_other_reasons_for_rebuilding(run, files, options, advice):
    assert advice in run(cached(files, **options)).findings["tier"]


@pytest.mark.parametrize(("position", "advice"), [(0, "gpuload.deterministic"), (1, "gpuload.batched")])
def test_the_slow_fallback_is_named(run, time, files, position, advice):
    def denoise(item):
        time.spend(1)
        return item

    tail = [crop(), lambda item: item]
    tail.insert(position, denoise)
    report = run(cached(files, scan_head(T) + tail), step=2)
    assert re.match(
        r"the loop waits 50% of the time; the fallback step denoise takes (9\d|100)% of the", report.verdict
    )
    assert advice in report.verdict


def test_a_cached_step_of_ones_own_is_blamed_on_the_cache(run, time, files):
    denoise = gpuload.deterministic(lambda item: time.spend(1) or item)
    report = run(cached(files, [*scan_head(T), denoise, crop()], cache_rate=0.25))
    assert "tier" in report.findings and "fallback" not in report.findings


@pytest.mark.parametrize("library", [gpuload, monai])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_resampling_after_a_random_step(run, time, files, library):
    *loading, spacing, normalise = scan_head(library.transforms)
    late = library.transforms.Compose([*loading, library.transforms.RandFlipd(BOTH), spacing, crop(library.transforms)])
    well = library.transforms.Compose([*loading, spacing, crop(library.transforms), normalise])
    reports = [
        run(cached(files, recipe) if library is gpuload else Slow(time, 1, dataset=SimpleNamespace(transform=recipe)))
        for recipe in (late, well)
    ]
    assert "Spacingd stands after a random step, so it runs every time; move it before RandFlipd" in reports[0].verdict
    assert "order" not in reports[1].findings


def test_workers_that_restart_every_epoch(run, time):
    report = run(Slow(time, 0.001, start=1, num_workers=4, persistent_workers=False), step=0.1, epochs=4)
    assert "99% of that is at the starts of epochs; persistent_workers=True" in report.verdict


def test_no_workers(run, time, monkeypatch):
    monkeypatch.setattr(verdict, "cores", lambda: 8)
    report = run(Slow(time, 0.1, num_workers=0), step=0.1)
    assert "try num_workers=8" in report.verdict and "epoch start" not in report.findings


def test_a_loader_that_is_only_prefetched_has_no_tiers(run):
    report = run(gpuload.wrap(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.zeros(4, 2)))))
    assert report.hits == report.stages == {}
    assert "gpuload only prefetches" in report.verdict


def test_the_parts_of_a_concatenation_add_up(run, files):
    parts = [cached(files[:4], cache_rate=rate).dataset for rate in (1, 0)]
    report = run(gpuload.DataLoader(torch.utils.data.ConcatDataset(parts), 2))
    assert report.hits == {"vram": 0, "host": 4, "disk": 0, "rebuilt": 10}  # parts fill as they go
    assert "71% of samples are rebuilt" in report.verdict


def test_a_fill_that_outlasts_the_run(run, time, files):
    time.costs["decode"] = 50
    report = run(cached(files), step=1)
    assert list(report.findings) == ["not the loader", "start-up"]
    assert "to fill the cache; a cache_dir would keep it" in report.verdict


def test_otherwise_the_longest_stage_is_named(run, time, files):
    time.costs["plan"] = 1
    loader = gpuload.DataLoader(cached(files).dataset, 2, sampler=range(8))  # planned anew for each epoch
    assert "the stage 'plan' takes" in run(loader).findings["stage"]


@pytest.mark.parametrize(("size", "text"), [(10.2e9, "11GB"), (1.01e9, "1.1GB"), (432e6, "440MB"), (5, "0.1kB")])
def test_budgets_are_rounded_up(size, text):
    assert verdict.round_up_size(size) == text
