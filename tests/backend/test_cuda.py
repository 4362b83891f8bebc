"""The GPU as a device: its pinned memory, its uploads, and which card it works on."""

import ctypes
import gc
import mmap
import os
import weakref

import numpy as np
import pytest
import torch

import gpuload
from gpuload.backend import get_device
from gpuload.backend.host import anonymous_memory
from tests.backend.loading import TIERS, loader_of, trained_on
from tests.support import assert_same

pytestmark = pytest.mark.cuda


def test_dropping_pinned_memory_never_waits_and_unpins_it_later(gpu):
    device, memory = get_device("cuda"), np.frombuffer(anonymous_memory(8192), np.uint8)[4096:]
    pinned, held = device.pin(memory), weakref.ref(memory)
    address, part = pinned.data_ptr(), pinned[10:]
    del memory, pinned
    device.synchronize_and_trim()
    assert part.is_pinned() and held().ctypes.data == address
    with gpu.never_waiting():
        part.to("cuda", non_blocking=True)
        del part
        device.trim_later().result()
    device.synchronize_and_trim()
    assert held() is None


def is_mapped(address):
    return ctypes.CDLL(None).msync(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), 1) == 0


def test_a_forked_worker_neither_inherits_pinned_memory_nor_unmaps_its_address(monkeypatch):
    mapping = anonymous_memory(1 << 20)
    monkeypatch.setattr("gpuload.backend.cuda.anonymous_memory", lambda size, maps=[mapping]: maps.pop())
    pinned, mapping = get_device("cuda").allocate_pinned(1 << 20), weakref.ref(mapping)
    assert is_mapped(pinned.data_ptr())
    if (child := os.fork()) == 0:
        inherited = is_mapped(pinned.data_ptr())
        del pinned
        os._exit(inherited + 2 * (mapping() is None))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.parametrize(("trait", "value"), [("reads_host_addresses", False), ("refuses_pinning", True)])
def test_pinning_that_cannot_work_raises_memory_error(gpu, trait, value):
    setattr(gpu, trait, value)
    with pytest.raises(MemoryError, match="pin"):
        get_device("cuda").allocate_pinned(4096)


def test_an_expanded_tensor_is_uploaded():
    image = torch.rand(1, 4, 4).expand(3, 4, 4)
    passed = next(iter(gpuload.wrap(torch.utils.data.DataLoader([{"image": image}] * 2, None), cache=False)))["image"]
    cached = gpuload.CacheDataset([{"image": image, "weight": image[:, 0, 0]}], gpuload.transforms.Flipd("image", 0))[0]
    assert passed.is_cuda and cached["image"].is_cuda
    assert_same(passed, image)
    assert_same(cached["image"], image.flip(1))


@pytest.mark.parametrize("how", ["current", "named"])
def test_work_for_the_second_card_makes_no_context_on_the_first(gpu, files, tmp_path, how):
    gpu.cards = 2
    if how == "current":
        torch.cuda.set_device(1)
    for tier in TIERS:
        loader = loader_of(files, tier, tmp_path / tier, **{"device": "cuda:1"} if how == "named" else {})
        assert {image.device for image in trained_on(loader, 2)} == {torch.device("cuda", 1)}
        assert loader.dataset[0][0]["image"].device == torch.device("cuda", 1)
    del loader
    gc.collect()
    get_device("cuda:1").synchronize_and_trim()
    assert list(gpu.contexts) == [1], gpu.contexts


def test_loading_on_the_cpu_makes_no_context(gpu, files):
    assert not any(image.is_cuda for image in trained_on(loader_of(files, "default", device="cpu"), 2))
    assert gpu.contexts == {}
