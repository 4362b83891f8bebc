"""The packed form loses nothing, in any tier and however it is read. The oracle is the array that went in."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuload
from gpuload import transforms as T
from gpuload.backend import get_device
from gpuload.cache.disk import blob
from gpuload.cache.disk.images import StoredImage
from gpuload.cache.disk.store import FileStore
from gpuload.cache.entries import ADDRESS, EXTENT, FORMAT, PACKED_BYTES, PALETTE, Entries, Slab, Structure, Tier
from gpuload.cache.packing import pack_slab
from gpuload.core.dtypes import DTYPES
from gpuload.core.sizes import aligned
from gpuload.primitives import bricks, geometry, staging
from gpuload.primitives.bricks import ENTRY, OFFSET_SHIFT, WIDTH_SHIFT
from gpuload.primitives.history import IDENTITY, Meta
from gpuload.primitives.output import tensors_of
from gpuload.primitives.program import Program
from gpuload.primitives.volume import Rows, Scope, Setting, Traits
from tests.support import assert_identical

BOTH = ("image", "label")
SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, -1.5]


def bytes_of(tensor):
    return tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes()


def image_of(shape, dtype, texture, seed):
    """A constant, with a box of `texture` in it."""
    rng = np.random.default_rng(seed)
    if texture == "bits":
        raw = rng.integers(2 if dtype == torch.bool else 256, size=(*shape, dtype.itemsize), dtype=np.uint8)
        image = torch.from_numpy(raw).view(dtype)[..., 0]
        if dtype in (torch.float16, torch.bfloat16):  # any kernel that writes these gives all NaNs the same bits
            image[image.isnan()] = np.nan
    elif texture == "special" and dtype.is_floating_point:
        image = torch.from_numpy(rng.choice(SPECIAL, shape)).to(dtype)
        image[image.isnan()] = np.nan
    else:
        whole = rng.integers(1 << rng.integers(1, 12), size=shape) - rng.integers(100)
        image = torch.from_numpy(whole / 7.3 if dtype.is_floating_point else whole).to(dtype)
    flat = image.view(torch.uint8).view(*shape, -1).numpy()
    flat[:, rng.integers(shape[1]) + 1 :, : rng.integers(shape[2] + 1)] = flat[0, 0, 0, 0]
    return image


def plain_slab(images, device):
    """One sample for each image, as the head leaves them."""
    bounds = np.cumsum([0, *(aligned(image.nbytes) for image in images)])
    joined = b"".join(bytes_of(image).ljust(aligned(image.nbytes)) for image in images)
    memory = torch.frombuffer(bytearray(joined), dtype=torch.uint8).to(device.place)
    entries = Entries.blank(len(images), 1)
    for row, image in enumerate(images):
        cell = entries.cells[row, 0]
        cell[ADDRESS], cell[FORMAT], cell[EXTENT] = (
            memory.data_ptr() + bounds[row],
            DTYPES.index(image.dtype),
            image.shape[1:],
        )
        entries.values[row, 0] = Meta("", tuple(image.shape[1:]), None, IDENTITY)
    entries.structures[:] = Structure.of(None, (0,), (Traits(images[0].dtype, len(images[0]), 3),))
    entries.tiers[:], entries.slabs[:] = Tier.FRESH, Slab(memory, np.arange(len(images)), bounds)
    return entries


def in_host(entries, device):
    slab = entries.slabs[0]
    memory = device.allocate_pinned(len(slab.memory)).copy_(slab.memory)
    moved = entries.take(np.arange(len(entries)))
    moved.cells[:, :, ADDRESS] += memory.data_ptr() - slab.memory.data_ptr()
    moved.tiers[:], moved.slabs[:] = Tier.HOST, Slab(memory, slab.samples, slab.bounds)
    return moved


def on_disk(entries, folder):
    store, slab, moved = FileStore(folder), entries.slabs[0], entries.take(np.arange(len(entries)))
    for row, [cell] in enumerate(entries.cells.tolist()):
        key, traits = f"{row:032x}", entries.structures[row].traits[0]
        layout = DTYPES[cell[FORMAT]], tuple(cell[EXTENT]), entries.values[row, 0], cell[PACKED_BYTES], cell[PALETTE]
        image = slab.memory[slab.bounds[row] : slab.bounds[row + 1]].cpu().numpy()
        store.put([(key, blob.write(key, {}, None, {0: blob.Picture(traits, *layout)}, [image]))])
        with store.reading(key) as reading:
            header = blob.verify(key, reading.data)
        moved.stored[row, 0] = StoredImage.of(store, key, reading.version, header.offsets[0], header.values[0])
    moved.tiers[:], moved.slabs[:], moved.cells[:, :, ADDRESS] = Tier.DISK, None, 0
    return moved


def volume_of(entries, device):
    order = np.arange(len(entries))
    rows = Rows(0 * order, order, order, order, *[order.astype(np.uint64)] * 2)
    return entries.trace(Scope(Setting(device), Program(device, immediate=True), rows))[0]


sides = st.sampled_from([1, 1, 2, 3, 7, 8, 9, 16, 21, 33])
blocks, sheets = st.tuples(sides, sides, sides), st.tuples(st.just(1), st.sampled_from([1, 19]), st.integers(1, 700))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=12)
@given(data=st.data(), channels=st.integers(1, 3), extents=st.lists(blocks, min_size=1, max_size=2) | st.tuples(sheets))
def test_any_view_in_any_tier_has_the_bits_of_the_array(device, tmp_path_factory, dtype, data, channels, extents):
    device, rng = get_device(device), np.random.default_rng(data.draw(st.integers(0, 1 << 30)))
    textures = rng.choice(["bits", "special", "whole", "whole"], len(extents))
    images = [image_of((channels, *e), dtype, t, rng.integers(99)) for e, t in zip(extents, textures, strict=True)]
    plain = plain_slab(images, device)
    packed = pack_slab(plain, device)
    assert packed.is_packed.all() and not plain.is_packed.any()
    stored = on_disk(packed, tmp_path_factory.mktemp("packed"))
    # The rows of one launch lie in every tier, and each stored image has two windows.
    entries = Entries.joined([packed, plain, in_host(packed, device), in_host(plain, device), stored, stored])
    images *= 6

    extent = np.array(extents * 6).T
    start = rng.integers(extent) * rng.integers(2, size=len(images))
    size = np.where(rng.integers(2, size=len(images)), extent - start, rng.integers(extent - start) + 1)
    flipped, order = rng.integers(2, size=size.shape) == 1, rng.permutation(3)[:, None]
    volume = geometry.permute(geometry.flip(geometry.crop(volume_of(entries, device), start, size), flipped), order)
    for row, (image, read) in enumerate(zip(images, tensors_of(volume), strict=True)):
        raw = image.view(torch.uint8).view(*image.shape, -1).numpy()
        window = raw[:, *map(slice, start[:, row], (start + size)[:, row])]
        expected = np.flip(window, 1 + np.flatnonzero(flipped[:, row])).transpose(0, *1 + order[:, 0], 4)
        assert read.dtype == dtype and bytes_of(read) == expected.tobytes(), f"row {row}"


def bits_per_voxel(image):
    packed = pack_slab(plain_slab([image], get_device("cpu")), get_device("cpu"))
    return 8 * len(packed.slabs[0].memory) / image.numel()


def test_a_constant_brick_costs_only_its_entry():
    label = torch.zeros(1, 64, 64, 64, dtype=torch.uint8)
    label[:, 8:40, 16:32] = 7
    assert bits_per_voxel(label) * label.numel() / 8 == 8**3 * ENTRY.itemsize + 64


@pytest.mark.parametrize("function", [lambda x: x, lambda x: (x - x.mean()) / x.std(), lambda x: (x / 64) ** 2.2])
def test_any_function_of_whole_numbers_takes_their_bits(function):
    whole = torch.randint(64, (2, 48, 48, 48)).float()
    whole[1] = whole[1] * 1.37 + 0.1  # each channel has values of its own
    assert 6 < bits_per_voxel(function(whole)) < 6.2


def test_the_crop_index_shrinks_with_the_label():
    label = torch.zeros(1, 96, 96, 96)
    label[:, 30:60, 30:60, 30:60] = 1
    dataset = gpuload.Dataset([{"label": label}], [T.RandCropByPosNegLabeld("label", "label", 8)], device="cpu")
    builder = dataset.cache.tiers.builder
    [plain] = builder.run(*builder.decode([0]))
    index = plain.only([key for key in plain.structures[0].keys if key != "label"])
    assert len(pack_slab(index, get_device("cpu")).slabs[0].memory) < index.plain_bytes[0] / 4


@pytest.mark.parametrize("shape", [(35, 51, 35), (65, 65, 9), (129, 129, 3), (1, 257, 257), (1, 1, 70_001)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32], ids=str)
def test_noise_grows_by_less_than_half_a_bit(shape, dtype):
    noise = torch.randint(256, (1, *shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]
    assert bits_per_voxel(noise) < 8 * dtype.itemsize + 0.5  # small, thin images are the worst case


@pytest.mark.parametrize("distinct", [65_536, 65_537])
def test_the_longest_palette_and_one_value_more(distinct):
    device = get_device("cpu")
    image = (torch.randperm(128**3) % distinct - 30_000).view(1, 128, 128, 128) / 7
    packed = pack_slab(plain_slab([image], device), device)
    assert packed.cells[0, 0, PALETTE] == (distinct if distinct == 65_536 else 0)
    assert torch.equal(tensors_of(volume_of(packed, device))[0], image)


@pytest.mark.parametrize("nan", [0x7FC00000, 0x7FFFFFFF, -1], ids=hex)
def test_every_nan_keeps_its_bits_among_few_values(device, nan):
    device, image = get_device(device), torch.randint(-3, 3, (1, 9, 9, 9)) / -7
    image.view(torch.int32)[0, 3, 4, 5] = nan
    [read] = tensors_of(volume_of(pack_slab(plain_slab([image], device), device), device))
    assert bytes_of(read) == bytes_of(image)


def test_the_larger_unit_of_a_huge_image(device, tmp_path, monkeypatch):
    monkeypatch.setattr(bricks, "_BYTES_FOR_LEAST_UNIT", 1 << 14)
    device, image = get_device(device), image_of((1, 29, 31, 23), torch.float32, "whole", 0)
    packed = pack_slab(plain_slab([image], device), device)
    assert packed.cells[0, 0, PACKED_BYTES] % 512 == 0
    volume = volume_of(Entries.joined([packed, in_host(packed, device), on_disk(packed, tmp_path)]), device)
    for read in tensors_of(geometry.crop(volume, np.full((3, 1), 9), np.full((3, 1), 14))):
        assert torch.equal(read.cpu(), image[:, 9:23, 9:23, 9:23])


def forged(device, folder, change):
    """An image on disk whose checksums are right, after `change` to a directory entry and a window over its brick."""
    image = torch.randint(50, (1, 24, 24, 24)) / 7
    packed = pack_slab(plain_slab([image], device), device)
    memory, directory = packed.slabs[0].memory, -(-4 * int(packed.cells[0, 0, PALETTE]) // 64) * 64
    entry = memory[directory : directory + 8].view(torch.int64)
    entry.copy_(change(entry))
    whole = volume_of(on_disk(packed, folder), device)
    return whole, geometry.crop(whole, np.zeros((3, 1), int), np.full((3, 1), 5))


@pytest.mark.parametrize("bits", [1 << 63, 163 << OFFSET_SHIFT, 32 << WIDTH_SHIFT], ids=["far", "at the end", "wide"])
def test_a_directory_entry_that_points_outside_is_refused(tmp_path, bits):
    for volume in forged(get_device("cpu"), tmp_path, lambda entry: entry | np.uint64(bits).view(np.int64).item()):
        with pytest.raises(blob.Damaged, match="points outside"):
            tensors_of(volume)


def test_a_place_beyond_the_palette_reads_its_last_value(device, tmp_path):
    for volume in forged(get_device(device), tmp_path, lambda entry: entry | 1 << 30):
        assert (tensors_of(volume)[0][0, :5, :5, :5].cpu() == torch.tensor(49) / 7).all()


def scans():
    rng = np.random.default_rng(0)
    label = np.zeros((1, 37, 30, 26), np.float32)
    label[:, 5:20, 8:19, 3:12] = 1
    return [{"image": np.float32(rng.integers(-30, 30, (2, 37, 30, 26)) / 7), "label": label} for _ in range(3)]


def affine(padding, prob=1.0, **more):
    return T.RandAffined(BOTH, (6, 7, 9), prob, (0.6,) * 3, translate_range=(14,) * 3, padding_mode=padding, **more)


TAILS = {
    "crops": lambda: [T.RandCropByPosNegLabeld(BOTH, "label", 11, num_samples=3), T.NormalizeIntensityd("image")],
    "padded": lambda: [T.RandFlipd(BOTH, 0.5), T.SpatialPadd(BOTH, 41)],
    "transposed": lambda: [T.RandFlipd(BOTH, 0.5), T.Transposed(BOTH, (0, 3, 1, 2))],
    "warp of a part": lambda: [T.RandFlipd(BOTH, 0.5), affine("zeros"), T.RandFlipd(BOTH, 0.5)],
    "mirrored warp of some": lambda: [affine("reflection", 0.5)],
    "crops after a warp": lambda: [T.RandRotated(BOTH, 0.4, prob=1), T.RandSpatialCropSamplesd(BOTH, 9, num_samples=2)],
}


def batches(dataset):
    return list(gpuload.DataLoader(dataset, 3, sampler=[0, 1, 2] * 3, seed=0))


@pytest.mark.parametrize("tail", TAILS)
def test_no_tier_shows_in_a_batch(device, tmp_path, tail):
    data, options = scans(), {"device": device, "progress": False}
    plain = gpuload.CacheDataset(data, TAILS[tail](), **options)
    expected, held = batches(plain), plain.cache.stats()
    budget = (held.vram_bytes + held.host_bytes) * 2 // 3
    for vram, host in (budget, 0), (0, budget), (0, 0):
        dataset = gpuload.PersistentDataset(
            data, TAILS[tail](), tmp_path, vram_budget=vram, host_budget=host, **options
        )
        dataset.cache.fill()
        assert_identical(batches(dataset), expected)
        stats = dataset.cache.stats()
        assert stats.vram_items + stats.host_items == (3 if vram + host else 0) and not stats.misses


def test_a_warp_reads_only_its_own_part_from_disk(tmp_path, monkeypatch):
    tail = [T.RandAffine(1.0, (0.3,) * 3, spatial_size=(16,) * 3, padding_mode="zeros")]
    dataset = gpuload.PersistentDataset([torch.randn(1, 128, 128, 128)], tail, tmp_path, device="cpu", host_budget=0)
    dataset.cache.fill()
    sizes, read = [], staging.read_excerpts
    monkeypatch.setattr(staging, "read_excerpts", lambda e, d: sizes.extend(x.nbytes for x in e) or read(e, d))
    assert next(iter(gpuload.DataLoader(dataset, 4, sampler=[0] * 4))).std() > 0.3
    assert 0 < max(sizes) <= 4 * 56**3
