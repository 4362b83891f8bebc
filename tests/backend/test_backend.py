import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import gpuload
from gpuload import transforms as T
from gpuload.backend import compiler, get_device
from gpuload.backend.cuda import CudaDevice
from gpuload.core.memory import ram
from tests.nvrtc import compile_errors
from tests.support import apply, assert_same, volume

_ANSWER = 'extern "C" int answer() { return 42; }'


def test_a_build_is_kept_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULOAD_KERNEL_CACHE", str(tmp_path / "first"))
    assert compiler.build(_ANSWER).answer() == 42
    [library] = (tmp_path / "first").iterdir()
    built = library.stat().st_mtime_ns
    compiler.build(_ANSWER)
    assert library.stat().st_mtime_ns == built
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / library.name).touch()
    monkeypatch.setenv("GPULOAD_KERNEL_CACHE", str(tmp_path / "second"))
    assert compiler.build(_ANSWER).answer() == 42


def test_kernels_build_where_nothing_can_be_kept(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPULOAD_KERNEL_CACHE", str(tmp_path / "file" / "kernels"))
    assert compiler.build(_ANSWER).answer() == 42


def test_no_compiler_gives_the_install_command(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(gpuload.SetupError, match=r"apt-get install g\+\+"):
        compiler.build(_ANSWER)


@pytest.mark.parametrize("version", ["12.8", "13.0"])
def test_a_gpu_without_cupy_gives_the_install_command_and_never_the_cpu(gpu, monkeypatch, version):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr("gpuload.backend._cuda", CudaDevice)  # and not the one that earlier tests have made
    with pytest.raises(gpuload.SetupError, match=rf'pip install "cupy-cuda{version[:2]}x'):
        gpuload.Dataset([volume((1, 2, 2))])[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_that_is_not_there():
    with pytest.raises(gpuload.SetupError, match="sees no GPU"):
        gpuload.Dataset([volume((1, 2, 2))], device="cuda")[0]


def test_the_nvrtc_check_can_fail():
    pytest.importorskip("cuda.bindings")
    assert "nonsense" in compile_errors("__global__ void kernel() { nonsense(); }")


@pytest.mark.parametrize("order", [(0, 3, 2, 1), (0, 1, 3, 2), (0, 2, 3, 1)])
@pytest.mark.parametrize("shape", [(2, 37, 3, 300), (1, 300, 16, 32), (3, 5, 1, 600)])
def test_transposes_in_whole_tiles_and_in_parts(shape, order, device):
    array = volume(shape)
    assert_same(apply(T.Transpose(order), array, device), array.transpose(order))


def test_dense_images_of_different_sizes_share_a_launch(device):
    item = {"a": volume((2, 7, 61, 300)), "b": volume((1, 5, 3)), "c": volume((1, 9, 4, 6))[:, :, ::2]}
    for keys in ("ab", "abc"):
        result = apply(T.RandShiftIntensityd(list(keys), (1, 1), prob=1), {key: item[key] for key in keys}, device)
        for key in keys:
            assert_same(result[key], item[key] + 1)


def test_host_memory_is_used_again_only_once_nothing_views_it():
    host, shape = get_device("cpu"), (3, 1 << 19)
    host.synchronize_and_trim()
    first = host.empty(shape, torch.float32)
    address, view = first.data_ptr(), first[1].numpy()
    del first
    second = host.empty(shape, torch.float32)
    assert second.data_ptr() != address
    del view
    assert host.empty(shape, torch.int32).data_ptr() == address


def test_a_small_result_does_not_keep_a_large_ones_memory():
    host, process, kept = get_device("cpu"), psutil.Process(), []
    host.synchronize_and_trim()
    before = process.memory_info().rss
    for _ in range(8):
        host.empty(60 << 20, torch.uint8).fill_(1)
        kept.append(host.empty(16 << 20, torch.uint8))
    assert process.memory_info().rss - before < 2 * sum(tensor.nbytes for tensor in kept)


@pytest.mark.cuda
def test_more_rows_than_a_grid_holds():
    arrays = volume((70_000, 1, 1, 2))
    dataset = gpuload.CacheDataset(list(arrays[:7]), T.RandFlip(1, 1), progress=False, device="cuda", vram_budget="1MB")
    [batch] = gpuload.DataLoader(dataset, 70_000, sampler=np.arange(70_000) % 7)
    assert_same(batch, arrays[np.arange(70_000) % 7][..., ::-1])


@pytest.mark.parametrize("place", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_offsets_are_right_past_two_to_the_31_voxels(place):
    if ram()[1] < 8 << 30:
        pytest.skip("needs 8 GiB of free memory")
    label = np.zeros((1, 1310, 1290, 1290), np.uint8)
    corner = volume((1, 6, 6, 6), dtype=np.uint8) + 1
    label[:, -8:-2, -8:-2, -8:-2] = corner
    assert np.ravel_multi_index((1302, 1282, 1282), label.shape[1:]) > 2**31

    tensor = torch.from_numpy(label).to(place)
    assert_same(T.CropForeground()(tensor), corner)
    moved = T.RandAffine(1, translate_range=[(650, 650), (640, 640), (640, 640)], spatial_size=6)(tensor)
    assert_same(moved, corner.astype(np.float32))
    del tensor

    crop = T.RandCropByPosNegLabeld("label", "label", 14, neg=0, image_key="label", num_samples=4)
    dataset = gpuload.CacheDataset([{"label": label}], crop, progress=False, device=place, host_budget="4GB")
    with pytest.warns(UserWarning, match="no background"):
        [batch] = gpuload.DataLoader(dataset)
    assert batch["label"].sum(dim=(1, 2, 3, 4)).tolist() == [int(corner.sum())] * 4


def test_importing_gpuload_loads_nothing_heavy():
    script = "import sys, gpuload; print(*{name.split('.')[0] for name in sys.modules})"
    root = Path(__file__).parents[2]
    loaded = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"cupy", "monai", "nibabel", "scipy", "matplotlib", "pydicom", "lmdb", "typer"} & set(loaded)
    assert get_device("cpu") is get_device(torch.device("cpu"))
