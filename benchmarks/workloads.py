"""The workloads, and the rows and targets that each has on this machine's device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from benchmarks import by_hand, recipes, synthetic
from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.scoreboard import Beats, Either, NearLimit, Row, Target

# Either budget holds any workload whole. Without a GPU, the VRAM tier is ordinary memory.
TIERS = {"VRAM": {"vram_budget": "8GB", "host_budget": 0}, "host": {"vram_budget": 0, "host_budget": "8GB"}}
META = {False: "plain tensors", None: "MetaTensors"}

_CPU_BATCH_TARGETS = (Either(Beats("MONAI", 10), NearLimit(1.3)), Beats("by hand", 1))
_CPU_FILL_TARGETS = (Either(Beats("MONAI", 5), NearLimit(1.5)),)


@dataclass(frozen=True)
class Data:
    """A set of files and its deterministic transforms."""

    name: str
    write: Callable[[int], list[dict]]
    small: int
    full: int
    head: Callable
    file_keys: tuple[str, ...]
    gpu_fill_targets: tuple[Target, ...]

    def files(self, size: str) -> list[dict]:
        return self.write(getattr(self, size))

    def fill_row(self) -> Row:
        return Row(f"fill, {self.name}", "s", self.gpu_fill_targets if ON_GPU else _CPU_FILL_TARGETS)


@dataclass(frozen=True)
class Workload:
    name: str
    data: Data
    tail: Callable
    by_hand: Callable
    batch_size: int
    batch: dict[str, tuple[tuple[int, ...], torch.dtype]]
    gpu_vram_targets: tuple[Target, ...]
    gpu_host_targets: tuple[Target, ...] = ()

    def row(self, tier: str) -> Row:
        gpu_targets = self.gpu_vram_targets if tier == "VRAM" else self.gpu_host_targets
        return Row(f"{self.name}, {tier}", "ms", gpu_targets if ON_GPU else _CPU_BATCH_TARGETS)

    def wrap_row(self, meta: bool | None) -> Row:
        """On a GPU, MetaTensors may add 0.25 ms, which the rows of Python time judge."""
        near = () if ON_GPU and meta is None else (NearLimit(1.1),)
        return Row(f"wrap, {self.name}, {META[meta]}", "ms", near)

    def recipe(self, T):
        return T.Compose([*self.data.head(T), *self.tail(T)])

    def check(self, batch) -> None:
        """Every contender must deliver the same thing to the same place."""
        assert {key: (tuple(batch[key].shape), batch[key].dtype) for key in self.batch} == self.batch
        assert batch["image"].device.type == DEVICE.type
        assert batch["image"].isfinite().all() and batch["image"].std() > 0


CT = Data("CT", synthetic.ct_scans, 8, 32, recipes.ct_head, recipes.BOTH, (Beats("MONAI", 8), NearLimit(1.5)))
MRI = Data("mri", synthetic.mri_scans, 4, 32, recipes.mri_head, recipes.BOTH, ())
JPEGS = Data("pictures", synthetic.pictures, 2400, 24_000, recipes.pictures_head, ("image",), (Beats("MONAI", 10),))

CT_CROP = Workload(
    "ct-crop",
    CT,
    recipes.ct_crop_tail,
    by_hand.ct_crop,
    batch_size=2,
    batch=dict.fromkeys(recipes.BOTH, ((8, 1, 96, 96, 96), torch.float32)),
    gpu_vram_targets=(Beats("by hand", 8), NearLimit(1.5)),
    gpu_host_targets=(Beats("MONAI", 50), NearLimit(1.6)),
)
CT_AUGMENT = replace(
    CT_CROP,
    name="ct-augment",
    tail=recipes.ct_augment_tail,
    by_hand=by_hand.ct_augment,
    gpu_vram_targets=(Beats("by hand", 6), NearLimit(3.5)),
)
MRI_CROP = Workload(
    "mri",
    MRI,
    recipes.mri_tail,
    by_hand.mri,
    batch_size=2,
    batch={"image": ((2, 4, 128, 128, 128), torch.float32), "label": ((2, 3, 128, 128, 128), torch.float32)},
    gpu_vram_targets=(Beats("by hand", 5), NearLimit(2)),
)
PICTURES = Workload(
    "pictures",
    JPEGS,
    recipes.pictures_tail,
    by_hand.pictures,
    batch_size=300,
    batch={"image": ((300, 1, 64, 64), torch.float32), "label": ((300,), torch.int64)},
    gpu_vram_targets=(Beats("by hand", 6),),
)
WORKLOADS = (CT_CROP, CT_AUGMENT, MRI_CROP, PICTURES)
