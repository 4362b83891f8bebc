"""A 3D U-Net small enough to train on two CPU cores."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import nn

_WIDTHS = (16, 32, 64)
_BACKGROUND_LOGIT = 3.0
SIZE_MULTIPLE = 2 ** len(_WIDTHS)


class UNet(nn.Module):
    """Maps (batch, channels, x, y, z) to one logit per class and voxel. Sizes are multiples of `SIZE_MULTIPLE`.

    The first layer already halves each axis: convolutions at full size would cost more than all the others together.
    """

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(_convolution(fed, width, stride=2), _convolution(width, width))
            for fed, width in pairwise((channels, *_WIDTHS))
        )
        rising = list(pairwise(reversed(_WIDTHS)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(fed, width, 2, stride=2) for fed, width in rising)
        self.merge = nn.ModuleList(_convolution(width, width) for _, width in rising)
        self.logits = nn.ConvTranspose3d(_WIDTHS[0], classes, 2, stride=2)
        # Else the first steps go on learning that background is common, and a small class may never come back.
        self.logits.bias = nn.Parameter(torch.tensor([_BACKGROUND_LOGIT] + [0.0] * (classes - 1)))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        skips = []
        for down in self.down:
            features = down(features)
            skips.append(features)
        for up, merge, skip in zip(self.up, self.merge, reversed(skips[:-1]), strict=True):
            features = merge(up(features) + skip)
        logits: torch.Tensor = self.logits(features)
        return logits


def _convolution(fed: int, width: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv3d(fed, width, 3, stride, padding=1, bias=False), nn.BatchNorm3d(width), nn.ReLU(True))
