"""The public datasets, as cached datasets that can download themselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.datasets.dataset import CacheDataset
from gpuload.io import public_sets
from gpuload.io.paths import FilePath
from gpuload.transforms import LoadImaged

Recipe = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class DecathlonDataset(CacheDataset):
    """One section ("training", "validation" or "test") of a Medical Segmentation Decathlon task, split as in MONAI.

    With no transform the files are only loaded. Further options, such as `vram_budget`, are `CacheDataset`'s.
    """

    def __init__(
        self,
        root_dir: FilePath,
        task: str,
        section: str,
        transform: Recipe = (),
        download: bool = False,
        seed: int = 0,
        val_frac: float = 0.2,
        cache_num: int = sys.maxsize,
        cache_rate: float = 1.0,
        num_workers: int | None = None,
        progress: bool = True,
        copy_cache: bool = True,
        as_contiguous: bool = True,
        runtime_cache: bool = False,
        **options: Any,
    ) -> None:
        public_sets.check_split(section, val_frac=val_frac)
        folder = public_sets.decathlon_folder(Path(root_dir).expanduser(), task, download, progress)
        self.section = section
        self.val_frac = val_frac
        self._properties = public_sets.decathlon_properties(folder)
        samples, self.indices = public_sets.decathlon_section(folder, section, seed, val_frac)
        if transform == ():
            transform = LoadImaged("image" if section == "test" else ("image", "label"))
        super().__init__(
            samples,
            transform,
            cache_num,
            cache_rate,
            num_workers,
            progress,
            copy_cache,
            as_contiguous,
            runtime_cache=runtime_cache,
            **options,
        )

    def get_indices(self) -> NDArray[np.int64]:
        """Where each sample stands in the "training" list of `dataset.json`. Empty for the test section."""
        return self.indices

    def get_properties(self, keys: Sequence[str] | str | None = None) -> dict[str, Any]:
        """Entries of `dataset.json`, such as "labels" and "modality": the named ones, or all."""
        wanted = self._properties if keys is None else [keys] if isinstance(keys, str) else keys
        return {key: self._properties[key] for key in wanted}


class MedNISTDataset(CacheDataset):
    """One section of MedNIST. Samples have the keys "image", "label" and "class_name".

    With no transform the files are only loaded. Further options, such as `vram_budget`, are `CacheDataset`'s.
    """

    def __init__(
        self,
        root_dir: FilePath,
        section: str,
        transform: Recipe = (),
        download: bool = False,
        seed: int = 0,
        val_frac: float = 0.1,
        test_frac: float = 0.1,
        cache_num: int = sys.maxsize,
        cache_rate: float = 1.0,
        num_workers: int | None = None,
        progress: bool = True,
        copy_cache: bool = True,
        as_contiguous: bool = True,
        runtime_cache: bool = False,
        **options: Any,
    ) -> None:
        public_sets.check_split(section, val_frac=val_frac, test_frac=test_frac)
        folder = public_sets.mednist_folder(Path(root_dir).expanduser(), download, progress)
        self.section = section
        self.val_frac = val_frac
        self.test_frac = test_frac
        samples = public_sets.mednist_section(folder, section, seed, val_frac, test_frac)
        self.num_class = len(public_sets.mednist_classes(folder))
        super().__init__(
            samples,
            LoadImaged("image") if transform == () else transform,
            cache_num,
            cache_rate,
            num_workers,
            progress,
            copy_cache,
            as_contiguous,
            runtime_cache=runtime_cache,
            **options,
        )

    def get_num_classes(self) -> int:
        return self.num_class


class MedMNISTDataset(CacheDataset):
    """One section of a 2D or 3D MedMNIST set, such as "pathmnist" or "organmnist3d", in its published split.

    A sample's "image" is a channel-first uint8 array, so the recipe needs no loading step. Its "label" is a class
    index, or ChestMNIST's 14 flags. Further options, such as `vram_budget`, are `CacheDataset`'s.
    """

    def __init__(
        self,
        root_dir: FilePath,
        name: str,
        section: str,
        transform: Recipe = None,
        download: bool = False,
        size: int = 28,
        *,
        progress: bool = True,
        **options: Any,
    ) -> None:
        public_sets.check_split(section)
        path = public_sets.medmnist_file(Path(root_dir).expanduser(), name, size, download, progress)
        self.section = section
        super().__init__(public_sets.medmnist_section(path, section), transform, progress=progress, **options)
