"""Each tail as a torch user would write it on device tensors, with uniform crops in place of label-guided ones."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import affine_grid, grid_sample

from benchmarks.machine import DEVICE
from benchmarks.recipes import BOTH, CT_PATCH, CT_PATCHES_PER_SCAN, MRI_PATCH


@dataclass
class Loader:
    """Shuffles, and calls `make_batch` with the indices of each batch."""

    make_batch: Callable[[torch.Tensor], dict]
    samples: int
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def __iter__(self):
        return map(self.make_batch, torch.randperm(self.samples).split(self.batch_size))


def ct_crop(samples):
    scans = _on_device(samples)
    return lambda indices: _flipped_crops([scans[i] for i in indices.tolist()] * CT_PATCHES_PER_SCAN, CT_PATCH)


def ct_augment(samples):
    crops = ct_crop(samples)

    def make_batch(indices):
        batch = crops(indices)
        count = len(batch["image"])
        grid = affine_grid(_turns_and_scales(count).to(DEVICE), batch["image"].shape, align_corners=False)
        image = _scale_and_shift(grid_sample(batch["image"], grid, align_corners=False))
        for patch in image:
            if random.random() < 0.5:
                patch.add_(torch.randn_like(patch), alpha=random.uniform(0, 0.1))
        return {"image": image, "label": grid_sample(batch["label"], grid, "nearest", align_corners=False)}

    return make_batch


def mri(samples):
    scans = _on_device(samples)

    def make_batch(indices):
        batch = _flipped_crops([scans[i] for i in indices.tolist()], MRI_PATCH)
        image, voxels = batch["image"], (2, 3, 4)
        inside = image != 0
        count = inside.sum(voxels, keepdim=True).clamp_(min=1)
        image.sub_(image.sum(voxels, keepdim=True) / count).mul_(inside)
        deviation = torch.linalg.vector_norm(image, dim=voxels, keepdim=True) / count.sqrt()
        _scale_and_shift(image.div_(deviation.clamp_(min=1e-8)))
        return batch

    return make_batch


def pictures(samples):
    images = torch.stack([sample["image"].as_tensor() for sample in samples]).to(DEVICE)
    labels = torch.tensor([sample["label"] for sample in samples], device=DEVICE)

    def make_batch(indices):
        turns, flips, zooms = torch.rand(3, len(indices)) < 0.5
        angle = _uniform(math.pi / 12, len(indices)) * turns
        mirror, shrink = 1 - 2 * flips, 1 / (1 + _uniform(0.1, len(indices)) * zooms)
        cos, sin, zero = angle.cos() * shrink, angle.sin() * shrink, torch.zeros_like(angle)
        matrices = torch.stack([cos, -sin * mirror, zero, sin, cos * mirror, zero], 1).view(-1, 2, 3)
        indices = indices.to(DEVICE)
        chosen = images[indices]
        grid = affine_grid(matrices.to(DEVICE), chosen.shape, align_corners=False)
        return {
            "image": grid_sample(chosen, grid, padding_mode="border", align_corners=False),
            "label": labels[indices],
        }

    return make_batch


def _on_device(samples):
    return [{key: sample[key].as_tensor().to(DEVICE).contiguous() for key in BOTH} for sample in samples]


def _flipped_crops(scans, patch):
    crops = {key: [] for key in BOTH}
    for scan in scans:
        starts = [random.randint(0, size - edge) for size, edge in zip(scan["image"].shape[1:], patch, strict=True)]
        window = (slice(None), *(slice(start, start + edge) for start, edge in zip(starts, patch, strict=True)))
        axes = [axis for axis in (1, 2, 3) if random.random() < 0.5]
        for key in BOTH:
            crops[key].append(scan[key][window].flip(axes) if axes else scan[key][window])
    return {key: torch.stack(crops[key]) for key in BOTH}


def _turns_and_scales(count):
    skew = _uniform(0.5, count, 3, 3).triu(1)
    matrices = torch.matrix_exp(skew - skew.mT) * (1 + _uniform(0.2, count, 1, 3))
    return torch.nn.functional.pad(matrices, (0, 1))


def _scale_and_shift(images):
    gain, offset = torch.empty(2, len(images), 1, 1, 1, 1, device=DEVICE).uniform_(-0.1, 0.1)
    return images.mul_(1 + gain).add_(offset)


def _uniform(bound, *shape):
    return torch.empty(shape).uniform_(-bound, bound)
