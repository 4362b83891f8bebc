"""No kernel grows with the number of steps or keys, so compiling takes time in proportion to them at most."""

import numpy as np
import pytest

from gpuload import transforms as T
from gpuload.backend.device import Device
from tests.support import apply, assert_same, volume


@pytest.fixture
def kernels(monkeypatch):
    rows, kernel = set(), Device.kernel
    monkeypatch.setattr(Device, "kernel", lambda device, variant: rows.add(variant.row) or kernel(device, variant))
    return rows


def test_a_long_chain_is_cut_into_passes(kernels):
    image = volume((1, 5, 6), dtype=np.int16).astype(np.float32)
    assert_same(apply(T.Compose([T.RandShiftIntensity((1, 1), prob=1.0)] * 200), image, "cpu"), image + 200)
    assert len(kernels) < 8 and max(row.count("Map<") for row in kernels) <= 24


def test_many_keys_share_a_few_kernels(kernels):
    item = {f"mask {number}": volume((1, 5, 6), number, np.uint8) for number in range(41)}
    for key, flipped in apply(T.RandFlipd(list(item), 1.0, 0), item, "cpu").items():
        assert_same(flipped, item[key][:, ::-1])
    assert len(kernels) < 8 and max(row.count("Store<") for row in kernels) <= 4
