"""A MONAI loader over bright boxes in noise, and a tiny network that finds them, for the other examples."""

import numpy as np
import torch
from monai import transforms as M
from monai.data import DataLoader, Dataset

BOTH = ("image", "label")


def samples(count):
    random = np.random.default_rng(0)
    for index in range(count):
        label = np.zeros((1, 12, 12, 12), np.float32)
        label[:, index % 4 : 8, 3:9, 4:10] = 1
        yield {"image": label + random.normal(0, 0.2, label.shape).astype(np.float32), "label": label, "id": index}


def training_loader(count=12):
    recipe = M.Compose([M.RandSpatialCropd(BOTH, 8), M.RandFlipd(BOTH, 0.5, 0)])
    return DataLoader(Dataset(list(samples(count)), recipe), batch_size=2, shuffle=True)


def validation_loader(count=5):
    return DataLoader(Dataset(list(samples(count)), M.CenterSpatialCropd(BOTH, 8)))


def network():
    layer = torch.nn.Conv3d(1, 1, 1)
    for parameter in layer.parameters():  # a few steps would not undo an unlucky start
        torch.nn.init.zeros_(parameter)
    return layer


loss = torch.nn.functional.binary_cross_entropy_with_logits
