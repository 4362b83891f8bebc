"""Trains and scores the U-Net on the batches of any loader, gpuload's or not."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch.nn import functional

from gpuload.cli.task import Task
from gpuload.cli.unet import UNet
from gpuload.core.errors import DataError

Batch = Mapping[str, Any]

_LEARNING_RATE = 0.01
_WINDOWS_PER_CALL = 8


@dataclass(frozen=True)
class Stretch:
    """What some training steps did. `waited` is the part of `seconds` that went on asking for batches."""

    loss: float
    patches: int
    seconds: float
    waited: float


class Trainer:
    """A fresh U-Net for `task`, whose learning rate falls to zero over `steps` steps."""

    def __init__(self, task: Task, steps: int, device: torch.device, seed: int) -> None:
        torch.manual_seed(seed)
        self.task = task
        self.device = device
        self.model = UNet(task.channels, len(task.classes)).to(device)
        self._class_values = torch.tensor(list(task.classes), dtype=torch.float32, device=device)
        self._optimizer = torch.optim.Adam(self.model.parameters(), _LEARNING_RATE)
        self._schedule = torch.optim.lr_scheduler.PolynomialLR(self._optimizer, steps, power=0.9)

    def train(self, batches: Iterable[Batch]) -> Stretch:
        """One step for each batch."""
        self.model.train()
        losses, patches, waited = [], 0, 0.0
        started = asked = time.perf_counter()
        for batch in batches:
            waited += time.perf_counter() - asked
            images, labels = self._tensors(batch)
            loss = _dice_and_cross_entropy(self.model(images), labels)
            self._optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            self._optimizer.step()
            self._schedule.step()
            losses.append(loss.item())
            patches += len(images)
            asked = time.perf_counter()
        return Stretch(sum(losses) / len(losses), patches, time.perf_counter() - started, waited)

    def validate(self, scans: Iterable[Batch]) -> float:
        """The mean Dice over whole scans and the foreground classes that each holds; NaN if none holds any."""
        self.model.eval()
        scores = []
        with torch.no_grad():
            for batch in scans:
                for image, label in zip(*self._tensors(batch), strict=True):
                    predicted = predict_in_windows(self.model, image, self.task.patch, len(self.task.classes))
                    scores += foreground_dice(predicted, label, len(self.task.classes))
        return sum(scores) / len(scores) if scores else math.nan

    def _tensors(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Plain images, and labels as positions in the task's list of classes."""
        # A tensor subclass, such as MONAI's, would slow down every operation of the step.
        images, labels = (batch[key].as_subclass(torch.Tensor).to(self.device).float() for key in ("image", "label"))
        if images.shape[1] != self.task.channels:
            raise DataError(f"its image has {images.shape[1]} channels, not {self.task.channels}", batch["case"][0])
        labels = labels[:, 0].contiguous()
        positions = torch.bucketize(labels, self._class_values[:-1])
        unlisted = self._class_values[positions] != labels
        if unlisted.any():
            case = batch["case"][int(unlisted.nonzero()[0, 0])]
            raise DataError(f"holds the value {labels[unlisted][0]:g}, which dataset.json does not list", case, "label")
        return images, positions


def predict_in_windows(
    model: Callable[[torch.Tensor], torch.Tensor], image: torch.Tensor, window: Sequence[int], classes: int
) -> torch.Tensor:
    """Each voxel's class, from the fewest windows that cover a (channels, x, y, z) scan at least as large as one."""
    per_axis = [
        [
            slice(start, start + edge)
            for start in torch.linspace(0, size - edge, -(-size // edge)).round().int().tolist()
        ]
        for size, edge in zip(image.shape[1:], window, strict=True)
    ]
    boxes = list(product([slice(None)], *per_axis))
    votes = image.new_zeros((classes, *image.shape[1:]))
    for first in range(0, len(boxes), _WINDOWS_PER_CALL):
        group = boxes[first : first + _WINDOWS_PER_CALL]
        for box, chances in zip(group, model(torch.stack([image[box] for box in group])).softmax(1), strict=True):
            votes[box] += chances
    return votes.max(0).indices  # several times quicker than argmax on a CPU


def foreground_dice(predicted: torch.Tensor, label: torch.Tensor, classes: int) -> list[float]:
    """The Dice of each class, other than 0, that the label holds."""
    confusion = torch.bincount((label * classes + predicted).flatten(), minlength=classes**2).view(classes, classes)
    dice = 2 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1))
    return dice[1:][confusion.sum(1)[1:] > 0].tolist()


def _dice_and_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    log_chances = logits.log_softmax(1)
    chances = log_chances.exp()
    truth = torch.zeros_like(chances).scatter_(1, labels[:, None], 1)
    voxels = (0, 2, 3, 4)  # pooled over the batch, because one patch often lacks a class
    dice = (2 * (chances * truth).sum(voxels) + 1) / (chances.sum(voxels) + truth.sum(voxels) + 1)
    return functional.nll_loss(log_chances, labels) + 1 - dice[1:].mean()
