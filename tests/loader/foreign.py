"""Datasets of the user's own, for the tests of `wrap`."""

import os

import torch
from torch.utils.data import Dataset

import gpuload


def on_cpu(loader, **options):
    return gpuload.wrap(loader, output_device="cpu", **options)


class Numbers(Dataset):
    """Says which process read each item."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == getattr(self, "broken", None):
            raise OSError("bad sector")
        return {"image": torch.arange(8.0).view(1, 2, 4) + 10 * index, "id": index, "reader": os.getpid()}
