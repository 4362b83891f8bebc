"""Each step against nnU-Net's own class, which is given the parameters that a row drew."""

import copy

import numpy as np
import pytest
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerDA5 import (
    nnUNetTrainerDA5,
    nnUNetTrainerDA5ord0,
)
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerDAOrd0 import nnUNetTrainer_DASegOrd0

import gpuload
from gpuload.interop.nnunet.adapter import NNUNET
from gpuload.interop.nnunet.steps import translated
from gpuload.nnunet.trainer import stock_loaders
from tests.nnunet.folders import dataset_for, trainer_for, write_dataset
from tests.support import assert_same, draws, numpy, volume
from tests.transforms.spatial.oracle import WARP_ROUNDING, assert_shares, assert_uniform

POWERS = BGContrast((0.7, 1.5))


def _chosen(values, neutral):
    """The channels that were drawn, and their parameters."""
    values = torch.tensor(values)
    drawn = (values != neutral).reshape(len(values), -1).any(dim=1)
    return drawn.nonzero()[:, 0], values[drawn]


def _blur(transform, sigma):
    return {"apply_to_channel": torch.tensor(sigma).any(dim=1), "sigmas": _chosen(sigma, 0)[1].tolist()}


def _factors(transform, factor):
    return dict(zip(("apply_to_channel", "multipliers"), _chosen(factor, 1), strict=True))


def _low_resolution(transform, zoom):
    channels, zoom = _chosen(zoom, 1)
    scales = zoom[:, None].repeat(1, 3)
    scales[:, list(transform.ignore_axes or ())] = 1
    return {"apply_to_channel": channels, "scales": scales}


def _gamma(transform, gamma):
    channels, gamma = _chosen(gamma, 1)
    flags = {"invert_image": [transform.p_invert_image] * 2, "retain_stats": [transform.p_retain_stats] * 2}
    return {"apply_to_channel": channels, "gamma": gamma, **flags}


INTENSITY = {
    "blur": (GaussianBlurTransform((0.5, 1.0), p_per_channel=0.5), _blur, 3),
    "2D isotropic blur": (GaussianBlurTransform((0.5, 1.0), synchronize_axes=True, p_per_channel=0.5), _blur, 2),
    "brightness": (MultiplicativeBrightnessTransform(POWERS, False, 0.5), _factors, 3),
    "contrast": (ContrastTransform(POWERS, True, False, 0.5), _factors, 3),
    "unclipped contrast": (ContrastTransform((0.5, 2), False, False, 0.5), _factors, 3),
    "low resolution": (SimulateLowResolutionTransform((0.3, 1), False, True, None, None, 0.5), _low_resolution, 3),
    "thin low resolution": (SimulateLowResolutionTransform((0.5, 1), False, True, (0,), None, 0.5), _low_resolution, 3),
    "2D low resolution": (SimulateLowResolutionTransform((0.5, 1), False, True, None, None, 0.5), _low_resolution, 2),
    "gamma": (GammaTransform(POWERS, 0, False, 0.5, 1), _gamma, 3),
    "inverted gamma": (GammaTransform(POWERS, 1, False, 0.5, 1), _gamma, 3),
    "plain gamma": (GammaTransform(POWERS, 0, False, 0.5, 0), _gamma, 3),
}


@pytest.mark.parametrize("name", INTENSITY)
def test_intensity_steps_give_nnunets_values(name, device):
    transform, parameters, ndim = INTENSITY[name]
    image = volume((2, *(5, 12, 23)[-ndim:]))
    image[1] *= 3
    batch = draws(translated(RandomTransform(transform, 0.8)), {"image": image}, device, 200)["image"]
    changed = []
    for row, meta in zip(batch, gpuload.metadata(batch), strict=True):
        expected, [record] = torch.from_numpy(image.copy()), meta.records
        if record.applied:
            expected = transform.apply({"image": expected}, **parameters(transform, **record.details))["image"]
        assert_same(row, expected, 2e-6)
        changed.append(record.applied)
    assert_shares(changed, {False: 0.2 + 0.8 / 4, True: 0.8 * 3 / 4})


def test_noise_has_one_deviation_for_all_channels_and_independent_values(device):
    step = translated(GaussianNoiseTransform((0, 0.1), synchronize_channels=True))
    noise = numpy(draws(step, {"image": np.full((2, 16, 16, 16), 0.5, np.float32)}, device, 100)["image"]) - 0.5
    deviations = noise.std(axis=(2, 3, 4))
    np.testing.assert_allclose(deviations[:, 0], deviations[:, 1], rtol=0.08)
    assert_uniform(deviations.mean(axis=1).clip(max=0.1), 0, 0.1)
    assert abs(np.corrcoef(noise[:, 0].ravel(), noise[:, 1].ravel())[0, 1]) < 0.01


def replayed(loader, name, records):
    """What `loader` makes of a case, with the corner, the warp and the mirrors of `records`."""
    drawn, *later = records
    image, label, previous, _ = loader._data.load_case(name)
    label = label[...] if previous is None else np.concatenate([label[...], previous[...][None]])
    box = [[start, start + size] for start, size in zip(drawn.details["corner"], loader.patch_size, strict=True)]
    sample = {"image": crop_and_pad_nd(image, box, 0), "segmentation": crop_and_pad_nd(label, box, -1)}
    sample = {key: torch.from_numpy(v[:, 0] if loader.patch_size_was_2d else v) for key, v in sample.items()}
    for transform in loader.transforms.transforms:
        if isinstance(transform, MirrorTransform):
            sample = transform.apply(sample, axes=[axis for axis, record in enumerate(later) if record.applied])
            continue
        if isinstance(transform, SpatialTransform):
            angle, scale, transform = drawn.details["angle"], drawn.details["scale"], copy.copy(transform)
            transform.p_rotation = transform.p_scaling = float(any(angle) or set(scale) != {1})
            transform.p_rot_per_axis, transform.p_synchronize_scaling_across_axes = 1, -1
            transform.rotation = lambda image, dim, angle=angle: angle[dim % len(angle)]
            transform.scaling = lambda image, dim, scale=scale: scale[dim]
        sample = transform(**sample)
    return sample


GEOMETRY = {
    "3D": ({}, "3d_fullres", nnUNetTrainer),
    "2D": ({}, "2d", nnUNetTrainer),
    "dummy-2D": ({}, "thin", nnUNetTrainer),
    "nearest labels": ({}, "3d_fullres", nnUNetTrainer_DASegOrd0),
    "a factor for each axis": ({}, "3d_lowres", nnUNetTrainerDA5),
    "nearest images": ({}, "3d_fullres", nnUNetTrainerDA5ord0),
    "labels padded with 0": ({"mask": [True]}, "3d_fullres", nnUNetTrainer),
    "mask, regions and ignore": ({"labels": "regions and ignore", "mask": [False, True]}, "3d_fullres", nnUNetTrainer),
    "cascade": ({}, "3d_cascade_fullres", nnUNetTrainer),
}


@pytest.mark.parametrize("name", GEOMETRY)
def test_patches_and_targets_are_nnunets(name, root, device):
    """The recipe is the trainer's, less the steps that change intensities, and with more of its rows warped."""
    options, configuration, kind = GEOMETRY[name]
    write_dataset(root, **options)
    loader = stock_loaders(trainer_for(root, configuration, kind))[0]
    steps = loader.transforms.transforms
    steps[:] = [step for step in steps if type(step).__name__ not in ("RandomTransform", "OneOfTransform")]
    [spatial] = [step for step in steps if isinstance(step, SpatialTransform)]
    spatial.p_rotation = spatial.p_scaling = 0.5
    if name == "labels padded with 0":
        spatial.border_mode_seg = "zeros"
    if kind in (nnUNetTrainerDA5, nnUNetTrainerDA5ord0):
        # An axis that is neither turned nor scaled is read halfway between voxels, where rounding picks the label.
        spatial.p_scaling = 1

    dataset = dataset_for(loader, device)
    assert not dataset.plan.fallbacks
    collated = next(iter(gpuload.DataLoader(dataset, 60, sampler=list(range(5)) * 12, seed=0, meta=True)))
    batch = NNUNET.batch_form(dataset.transform.placed(), True).batch(collated, {})
    unlike, stock = 0, next(loader)
    assert [(t.shape[1:], t.dtype) for t in batch["target"]] == [(t.shape[1:], t.dtype) for t in stock["target"]]
    for row, meta in enumerate(gpuload.metadata(collated["image"])):
        expected = replayed(loader, batch["keys"][row], meta.records)
        apart = np.abs(numpy(batch["data"][row]) - numpy(expected["image"]))
        unlike += (apart > WARP_ROUNDING * expected["image"].abs().max().item()).sum()
        for ours, theirs in zip(batch["target"], expected["segmentation"], strict=True):
            unlike += (numpy(ours[row]) != numpy(theirs)).sum()
    # Of about 140,000 voxels, a few lie within float32's rounding of a tie.
    assert unlike <= 4
