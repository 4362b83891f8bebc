import monai.transforms as M
import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from gpuload.core.dtypes import DTYPES
from tests.support import apply, assert_same, meta_tensor, volume


def assert_same_bits(ours, theirs):
    assert ours.dtype == theirs.dtype
    assert_same(ours.cpu().view(torch.uint8), theirs.view(torch.uint8))


def every_format(tensors):
    return {str(dtype): tensor for dtype, tensor in zip(DTYPES, tensors, strict=True)}


def test_casts_into_every_type_are_torchs(device):
    values = torch.from_numpy(volume((1, 20, 33))) * 30000
    sources = every_format(values if dtype.is_signed or dtype.itemsize < 4 else values.abs() for dtype in DTYPES)
    result = apply(T.CastToTyped([*sources], DTYPES), sources, device)
    for (key, source), dtype in zip(sources.items(), DTYPES, strict=True):
        assert_same_bits(result[key], source.to(dtype))


def test_casts_out_of_every_type_are_torchs(device):
    values = torch.from_numpy(np.random.default_rng(0).integers(-60000, 60000, (1, 20, 33)))
    sources = every_format(values.to(dtype) for dtype in DTYPES)
    result = apply(T.CastToTyped([*sources], torch.float64), sources, device)
    for key, source in sources.items():
        assert_same_bits(result[key], source.to(torch.float64))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_and_every_tie_between_two_rounds_as_in_torch(half):
    every = torch.arange(1 << 16).to(torch.uint16).view(half)
    every = every[every.isfinite()].sort().values[None, None]
    assert_same_bits(T.CastToType(torch.float32)(every), every.float())
    ties = ((every[..., 1:].double() + every[..., :-1].double()) / 2).float()
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ties * 2, ties * 0 + 65520])
    assert_same_bits(T.CastToType(half)(near), near.to(half))
    assert T.CastToType(half)(torch.full((1, 2, 2), torch.nan)).isnan().all()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([2.999999999, -0.999999999, 7.0]), torch.int16),
        (np.array([1e-60, 0.0, -1.0]), torch.bool),
        (np.array([2**24 + 1, -(2**30) - 3, 5], np.int32), torch.uint8),
        (np.array([2**31 - 1, -(2**31), 2**24 + 1], np.int32), torch.int64),
    ],
)
def test_wide_values_do_not_pass_through_float32(device, values, dtype):
    assert_same(apply(T.CastToType(dtype), values[None, None], device), torch.tensor(values[None, None]).to(dtype))


def test_an_overflow_of_float16_is_named():
    with pytest.raises(gpuload.DataError, match="beyond 65504"):
        apply(T.CastToType(np.float16), np.full((1, 2, 2), 70000, np.float32), "cpu")


def test_a_narrow_type_rounds_even_if_a_wide_one_follows(device):
    image = volume((1, 9, 9))
    result = apply(T.Compose([T.CastToType(np.float16), T.CastToType("float32")]), image, device)
    assert_same(result, image.astype(np.float16).astype(np.float32))


@pytest.mark.parametrize("name", ["EnsureTyped", "ToTensord"])
@pytest.mark.parametrize("named", [{}, {"dtype": torch.float64}])
def test_all_kinds_of_values_become_monais_tensors(name, named):
    item = {"image": volume((1, 3, 4)), "number": 3, "real": 0.5, "list": [1, 2], "vector": np.arange(3.0)}
    ours, theirs = (getattr(of, name)([*item], **named)(item) for of in (T, M))
    for key in item:
        assert isinstance(ours[key], torch.Tensor)
        assert_same(ours[key], theirs[key])


def test_text_stays_and_sequences_can_stay():
    item = {"name": "scan", "list": [1, 2], "nothing": None}
    result = T.EnsureTyped([*item], wrap_sequence=False)(item)
    assert result == item
    assert all(isinstance(entry, torch.Tensor) for entry in result["list"])


def test_numpy_on_request(device):
    image = volume((1, 3, 4))
    result = apply(T.Compose([T.Flip(0), T.EnsureType("numpy", np.float64)]), image, device)
    assert type(result) is np.ndarray
    assert_same(result, image[:, ::-1].astype(np.float64))


def test_the_affine_is_kept_unless_track_meta_is_false():
    affine = np.diag([2.0, 3.0, 4.0, 1.0])
    image = meta_tensor(volume((1, 3, 4, 5)), affine)
    assert_same(T.EnsureType()(image).affine, affine)
    assert not hasattr(T.ToTensor(track_meta=False)(image), "affine")


def test_to_device(device):
    items = [{"image": volume((1, 3, 4), i), "label": i} for i in range(2)]
    dataset = gpuload.Dataset(items, T.ToDeviced(["image", "label"], "cpu", non_blocking=True), device=device)
    [batch] = gpuload.DataLoader(dataset, 2)
    assert batch["image"].device.type == "cpu" and batch["label"].tolist() == [0, 1]
    assert_same(batch["image"], np.stack([item["image"] for item in items]))
