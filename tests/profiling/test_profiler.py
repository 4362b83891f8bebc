import json
import threading
import weakref

import monai
import numpy as np
import PIL.Image
import pytest
import torch
from pytest import approx

import gpuload
from gpuload.core import stages
from tests.profiling.stand_ins import Gpu, Slow, Time, hide_package, install_nvml
from tests.support import assert_identical, scan_recipe, write_scans


@pytest.fixture
def time(monkeypatch):
    return Time(monkeypatch)


def run(loader, step=lambda: None, epochs=1, **options):
    with gpuload.profile(loader, **{"device": "cpu"} | options) as profiled:
        for _ in range(epochs):
            for _ in profiled:
                step()
    return profiled.report


def test_rates_and_shares_leave_out_the_first_batch(time):
    report = run(Slow(time, 0.01, start=5), lambda: time.spend(0.03))
    assert (report.batches, report.epochs, report.first_batch_seconds) == (10, 1, approx(5.01))
    assert report.wait_share == approx(0.25)
    assert (report.batches_per_second, report.samples_per_second) == approx((25, 100))
    assert report.bytes_per_second == approx(25 * (400 + 32))
    assert report.step_percentiles == approx(dict.fromkeys(("p50", "p90", "p99", "max"), 0.03))


def test_epoch_starts_count_and_time_between_epochs_does_not(time):
    with gpuload.profile(Slow(time, 0.01, start=0.5), device="cpu") as profiled:
        for _ in range(3):
            for _ in profiled:
                time.spend(0.02)
            time.spend(60)
    report = profiled.report
    assert report.epoch_start_seconds == approx([0.51, 0.51])
    assert (report.wait_percentiles["p50"], report.wait_percentiles["max"]) == approx((0.01, 0.51))
    assert report.step_seconds == approx(29 * 0.02)


def test_a_break_ends_the_step_and_a_probe_is_no_epoch(time):
    with gpuload.profile(Slow(time, 0.01), device="cpu") as profiled:
        iter(profiled)
        for index, _ in enumerate(profiled):
            time.spend(0.02)
            if index == 2:
                break
        assert profiled.report.batches == 3
        time.spend(60)
    assert (profiled.report.epochs, profiled.report.step_seconds) == (1, approx(0.04))


def test_an_error_passes_through_and_leaves_a_report():
    def failing():
        yield 1
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"), gpuload.profile(failing()) as profiled:
        list(profiled)
    assert (profiled.report.batches, stages.listeners) == (1, [])


@pytest.mark.parametrize("loader", [[], [0]])
def test_too_short_a_loop_still_reports(loader, tmp_path):
    report = run(loader)
    assert list(report.findings) == ["too short"]
    assert json.loads(report.to_json())["wait_share"] is None
    assert report.verdict in str(report)
    assert report.plot(tmp_path / "short.png").exists()


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="iterable, got int"):
        gpuload.profile(3)
    with pytest.raises(ValueError, match="device must be"):
        gpuload.profile([], device="gpu")
    with pytest.raises(RuntimeError, match="inside that block"):
        iter(gpuload.profile([]))


def test_the_loop_goes_on_unwatched_after_the_block():
    with gpuload.profile(range(5)) as profiled:
        batches = iter(profiled)
        next(batches)
    assert (list(batches), list(profiled), profiled.report.batches) == ([1, 2, 3, 4], [0, 1, 2, 3, 4], 1)


def test_it_keeps_no_batch_alive():
    with gpuload.profile(torch.zeros(2) for _ in range(2)) as profiled:
        batches = iter(profiled)
        dropped = weakref.ref(next(batches))
        assert dropped() is None


@pytest.mark.parametrize(("batch_size", "samples"), [(4, [4, 2]), (None, [1] * 6)])
@pytest.mark.parametrize("make", [torch.utils.data.DataLoader, monai.data.DataLoader])
def test_other_loaders_are_counted(make, batch_size, samples):
    items = [(monai.data.MetaTensor(torch.zeros(3, 5)), np.zeros(2, np.uint8)) for _ in range(6)]
    plain = {} if batch_size else {"collate_fn": lambda item: item}
    report = run(make(items, batch_size=batch_size, **plain))
    assert report.timeline.samples.tolist() == samples
    assert report.timeline.bytes.sum() == 6 * 62
    assert report.stages == report.hits == {}


@pytest.mark.parametrize(("load", "share"), [(0.008, 0), (0.025, 0.6)])
def test_a_wait_counts_only_where_the_gpu_runs_dry(monkeypatch, time, load, share):
    """Python spends all of its time in `next()` in both cases."""
    gpu = Gpu(monkeypatch, time)
    with gpuload.profile(Slow(time, load, length=200)) as profiled:
        for _ in profiled:
            gpu.launch(0.01)
        assert gpu.synchronised == 0
    assert profiled.report.wait_share == approx(share, abs=1e-6)
    assert profiled.report.step_percentiles["p50"] == approx(0.01)
    assert gpu.events < 100
    assert "CUDA events on Stand-in" in str(profiled.report)


@pytest.mark.parametrize("uuid", ["GPU-1234", "MIG-1234"])
def test_nvml_figures_and_refusals(monkeypatch, time, tmp_path, uuid):
    Gpu(monkeypatch, time)
    calls = install_nvml(monkeypatch, uuid, refused={"nvmlDeviceGetUtilizationRates"})
    report = run(Slow(time, 0.01), device=None)
    assert {figure: values["mean"] for figure, values in report.gpu_figures.items()} == {
        "memory": 3 << 30,
        "power": 250,
        "pcie_rx": 2 << 20,
        "pcie_tx": 1024,
    }
    assert "250 W / 250 W" in str(report)
    assert "Missing, because NVML refused (Not Supported): GPU utilisation." in str(report)
    assert calls[-1] == "nvmlShutdown"
    assert "gpuload-nvml" not in [thread.name for thread in threading.enumerate()]
    assert PIL.Image.open(report.plot(tmp_path / "gpu.png")).height > 500


@pytest.mark.parametrize("fault", ["no package", "no library"])
def test_the_loop_needs_no_nvml(monkeypatch, time, fault):
    Gpu(monkeypatch, time)
    if fault == "no package":
        hide_package(monkeypatch, "pynvml")
    else:
        install_nvml(monkeypatch, refused={"nvmlInit"})
    report = run(Slow(time, 0.01), device=None)
    assert (report.batches, len(report.missing)) == (10, 5)
    assert "NVML is not available" in str(report)


def test_our_loader_gives_the_same_batches_with_stages_and_hits(tmp_path):
    files = write_scans(tmp_path, 6)
    datasets = [gpuload.CacheDataset(files, scan_recipe(), cache_num=2, progress=False) for _ in range(2)]
    plain, watched = (gpuload.DataLoader(dataset, 2, seed=1) for dataset in datasets)
    with gpuload.profile(watched) as profiled:
        assert (len(profiled), profiled.dataset) == (3, datasets[1])
        assert_identical([list(profiled), list(profiled)], [list(plain), list(plain)])
    figures = json.loads(profiled.report.to_json())
    assert figures["hits"] == {"vram": 0, "host": 2, "disk": 0, "rebuilt": 8}
    assert {"decode", "head", "plan", "launch"} <= figures["stages"].keys()
    assert "decode" in figures["start_up_stages"]
    assert figures["timeline"]["samples"] == [4] * 6


def test_a_stage_excludes_inner_ones_and_other_loaders(time):
    def inner(item):
        time.spend(0.5)
        return item

    def elsewhere(item):
        time.spend(9)
        return item

    images = [np.zeros((1, 4, 4), np.float32)] * 3
    loader, other = (gpuload.DataLoader(gpuload.CacheDataset(images, f, progress=False)) for f in (inner, elsewhere))
    assert run(loader, lambda: list(other)).stages == {"own step inner": approx(1.0)}


def test_stages_are_ranges_for_torch_profiler_and_nvtx(monkeypatch):
    started, ended = [], []
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda.nvtx, "range_start", lambda name: started.append(name) or len(started) - 1)
    monkeypatch.setattr(torch.cuda.nvtx, "range_end", ended.append)
    dataset = gpuload.CacheDataset([np.zeros((1, 4, 4), np.float32)] * 2, lambda item: item, progress=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        run(gpuload.DataLoader(dataset))
    expected = {"gpuload: next batch", "gpuload: step", "gpuload: fill", "gpuload: own step <lambda>"}
    assert expected <= {event.name for event in trace.events()}
    assert expected <= set(started)
    assert sorted(ended) == list(range(len(started)))


def test_the_timeline_is_coloured_by_its_shares(time, tmp_path):
    report = run(Slow(time, 0.03, length=3000), lambda: time.spend(0.01))
    pixels = np.asarray(PIL.Image.open(report.plot(tmp_path / "new/timeline.png")).convert("RGB"))
    waiting, stepping = ((pixels == colour).all(-1).sum() for colour in ((0xD5, 0x5E, 0), (0, 0x72, 0xB2)))
    assert waiting / stepping == approx(3, rel=0.05)


def test_a_steps_name_stays_text(time, tmp_path):
    def step(item):
        time.spend(1)
        return item

    step.__name__ = "[red]$\\nope{$\x1b[2J"
    report = run(gpuload.DataLoader(gpuload.Dataset([np.zeros((1, 2, 2), np.float32)] * 3, step)))
    assert str(report).count(r"[red]$\nope{$\x1b[2J") == 2
    assert r"[red]$\nope{$\x1b[2J" in report.plot(tmp_path / "names.svg").read_text()


def test_a_plot_without_matplotlib_gives_the_command(monkeypatch, tmp_path):
    hide_package(monkeypatch, "matplotlib")
    with pytest.raises(gpuload.SetupError, match="pip install matplotlib"):
        run(range(3)).plot(tmp_path / "timeline.png")
