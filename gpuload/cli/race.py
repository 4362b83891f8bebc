"""Runs the contenders of `gpuload compare`, each from an empty cache and with the same seed."""

from __future__ import annotations

import gc
import importlib.util
import platform
import re
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

import gpuload
from gpuload.cli.monai_peer import monai_loader
from gpuload.cli.recipe import SCANS_PER_BATCH, training_recipe, validation_recipe
from gpuload.cli.task import Task
from gpuload.cli.training import Trainer
from gpuload.core.memory import cores
from gpuload.io.paths import Sample

_KINDS = ("Dataset", "PersistentDataset", "LMDBDataset", "CacheDataset")
_WARM_UP_EPOCHS = 2  # the second reads what the first has stored


class Contender(NamedTuple):
    library: str
    kind: str

    def __str__(self) -> str:
        return f"{'MONAI' if self.library == 'monai' else self.library} {self.kind}"


@dataclass(frozen=True)
class Result:
    """Set-up is the building of the dataset and the loader, with any fill that comes before the first epoch."""

    contender: Contender
    set_up_seconds: float
    epoch_seconds: list[float]
    waited_seconds: float
    dice: float

    @property
    def seconds(self) -> float:
        return self.set_up_seconds + sum(self.epoch_seconds)

    @property
    def data_seconds(self) -> float:
        return self.set_up_seconds + self.waited_seconds


def contenders(only: str | None) -> tuple[list[Contender], list[str]]:
    """Those that can run, and a line for each package that keeps others out."""
    wanted = [
        Contender(library, kind) for kind in _KINDS for library in ("monai", "gpuload") if only in (None, library)
    ]
    absent = []
    for package, needed_by in (("monai", "monai"), ("lmdb", "LMDBDataset")):
        if any(needed_by in contender for contender in wanted) and importlib.util.find_spec(package) is None:
            wanted = [contender for contender in wanted if needed_by not in contender]
            absent.append(f"Datasets that need {package} are left out. To race them: pip install {package}")
    return wanted, absent


def hardware(device: torch.device) -> str:
    description = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", description.read_text()) if description.exists() else None
    cpu = f"{cores()} cores of {named[1] if named else platform.machine()}"
    return f"{torch.cuda.get_device_name(device)} and {cpu}" if device.type == "cuda" else f"{cpu}, no GPU"


class Race:
    def __init__(self, task: Task, epochs: int, workers: int, vram_budget: str | None, seed: int) -> None:
        self._task, self._epochs, self._workers, self._vram_budget = task, epochs, workers, vram_budget
        self._seed = seed
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # Reading every scan once finds a faulty one now, and spares the first contender a cold page cache.
        for _ in self._whole_scans(task.training + task.validation):
            pass

    def _whole_scans(self, samples: list[Sample]) -> gpuload.DataLoader:
        recipe = validation_recipe(gpuload.transforms, self._task)
        return gpuload.DataLoader(gpuload.Dataset(samples, recipe, device=self.device))

    def run(self, contender: Contender) -> Result:
        """After an untimed run on one batch, which imports, compiles kernels and tunes the convolutions."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"monai\b")
            self._train(contender, self._task.training[:SCANS_PER_BATCH], _WARM_UP_EPOCHS)
            trainer, set_up, epochs, waited = self._train(contender, self._task.training, self._epochs)
        return Result(contender, set_up, epochs, waited, trainer.validate(self._whole_scans(self._task.validation)))

    def _train(
        self, contender: Contender, samples: list[Sample], epochs: int
    ) -> tuple[Trainer, float, list[float], float]:
        trainer = Trainer(self._task, epochs * -(-len(samples) // SCANS_PER_BATCH), self.device, self._seed)
        with TemporaryDirectory(prefix="gpuload-compare-") as folder:
            started = time.perf_counter()
            kind, options = contender.kind, self._options(contender, folder)
            if contender.library == "gpuload":
                loader = self._ours(kind, samples, options)
            else:
                loader = monai_loader(kind, samples, options, self._task, self.device, self._workers, self._seed)
            set_up = time.perf_counter() - started
            stretches = [trainer.train(loader) for _ in range(epochs)]
            del loader
            gc.collect()  # its workers and memory must not burden the next contender
        return trainer, set_up, [each.seconds for each in stretches], sum(each.waited for each in stretches)

    def _options(self, contender: Contender, folder: str) -> dict[str, Any]:
        by_kind: dict[str, dict[str, Any]] = {
            "Dataset": {},
            "PersistentDataset": {"cache_dir": folder},
            "LMDBDataset": {"cache_dir": folder, "progress": False},
            "CacheDataset": {"num_workers": self._workers, "progress": False, "copy_cache": False},
        }
        return by_kind[contender.kind]

    def _ours(self, kind: str, samples: list[Sample], options: dict[str, Any]) -> Any:
        recipe = training_recipe(gpuload.transforms, self._task)
        budget = {} if kind == "Dataset" else {"vram_budget": self._vram_budget}
        dataset = getattr(gpuload, kind)(samples, recipe, device=self.device, **options, **budget)
        if dataset.cache.options.fills_first:  # now, as MONAI does, and not within the first epoch
            dataset.cache.fill()
        return gpuload.DataLoader(dataset, SCANS_PER_BATCH, shuffle=True, num_workers=self._workers, seed=self._seed)
