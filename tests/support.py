"""What tests of transforms and loaders share."""

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor

import gpuload


def volume(shape, seed=0, dtype=np.float32):
    """Noise between -1 and 2, or whole numbers from 0 to 99."""
    rng = np.random.default_rng(seed)
    return (rng.uniform(-1, 2, shape) if np.dtype(dtype).kind == "f" else rng.integers(100, size=shape)).astype(dtype)


def meta_tensor(array, affine=None):
    """Both MONAI and gpuload take this as an image with an affine."""
    return MetaTensor(torch.from_numpy(array.copy()), affine=torch.tensor(np.eye(4) if affine is None else affine))


def apply(transform, item, device, seed=0):
    """One finished sample from a dataset on `device`: through the head, the cache and the tail."""
    torch.manual_seed(seed)
    return gpuload.Dataset([item], transform, device=device)[0]


def draws(transform, item, device, count, seed=0):
    """One batch of `count` draws on `item`, planned ahead as in training, with metadata."""
    dataset = gpuload.CacheDataset([item], transform, progress=False, device=device)
    return next(iter(gpuload.DataLoader(dataset, batch_size=count, sampler=[0] * count, seed=seed, meta=True)))


def numpy(tensor):
    return tensor.detach().as_subclass(torch.Tensor).cpu().numpy() if isinstance(tensor, torch.Tensor) else tensor


def assert_same(ours, theirs, rounding=0.0):
    """Equal in shape and type, and in values up to `rounding` times the largest of them."""
    ours, theirs = numpy(ours), numpy(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if rounding:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=rounding * np.abs(theirs).max())
    else:
        np.testing.assert_array_equal(ours, theirs)


def assert_identical(first, second):
    """Batches, or lists of them, bit for bit."""
    if isinstance(first, dict):
        assert list(first) == list(second)
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list | tuple):
        assert len(first) == len(second)
        for a, b in zip(first, second, strict=True):
            assert_identical(a, b)
    elif isinstance(first, torch.Tensor | np.ndarray):
        assert type(first) is type(second)
        assert_same(first, second)
    else:
        assert first == second


def save_nifti(path, array, affine=None):
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine, dtype=array.dtype), path)
    return str(path)


def write_scans(folder, count, shape=(20, 18, 16)):
    """A data list of small scans that differ in size, each with a box for its label."""
    files = []
    for index in range(count):
        size = tuple(length + (index + axis) % 3 for axis, length in enumerate(shape))
        label = np.zeros(size, np.uint8)
        label[3 + index % 4 : 9, 4:10, 5:9] = 1
        affine = np.diag([-1.0, 1.1, 1.3, 1.0])
        image = save_nifti(folder / f"image_{index}.nii.gz", volume(size, index), affine)
        files.append(
            {"image": image, "label": save_nifti(folder / f"label_{index}.nii.gz", label, affine), "id": index}
        )
    return files


def scan_head(T):
    both = ("image", "label")
    return [
        T.LoadImaged(both),
        T.EnsureChannelFirstd(both),
        T.Orientationd(both, "RAS"),
        T.Spacingd(both, (1.0, 1.0, 1.0), mode=("bilinear", "nearest")),
        T.NormalizeIntensityd("image"),
    ]


def scan_tail(T):
    both = ("image", "label")
    return [
        T.RandCropByPosNegLabeld(both, "label", (8, 8, 8), num_samples=2, image_key="image"),
        T.RandFlipd(both, 0.5, 0),
        T.RandAffined(both, prob=0.5, rotate_range=(0.3, 0.3, 0.3), mode=("bilinear", "nearest")),
        T.NormalizeIntensityd("image"),
        T.RandGaussianNoised("image", 0.5),
    ]


def scan_recipe(T=gpuload.transforms):
    return T.Compose(scan_head(T) + scan_tail(T))
