"""Runs a transform of nnU-Net's that has no kernel here."""

from __future__ import annotations

import copy
import functools
import threading
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.utils.random import RandomTransform

from gpuload.core.draws import Draws
from gpuload.interop.nnunet.cases import CASE
from gpuload.primitives.collate import map_tensors
from gpuload.primitives.items import Sample
from gpuload.primitives.steps import Placed
from gpuload.primitives.volume import Setting
from gpuload.transforms.nnunet.sampling import IMAGE
from gpuload.transforms.own import OwnStep, run_where


class RunAsItIs(OwnStep):
    """Calls the transform on the CPU, for which it was written.

    The coin of a RandomTransform is drawn here, so only the samples that win it leave the device. Each thread calls a
    copy of its own, as each of nnU-Net's workers would, so threads need not take turns.
    """

    def __init__(self, transform: Any, reason: str) -> None:
        self.prob, self._reason, self._copies = 1.0, reason, threading.local()
        if type(transform) is RandomTransform:
            self.prob, transform = transform.apply_probability, transform.transform
        super().__init__(transform)

    @property
    def fallback(self) -> str:
        share = "each sample" if self.prob >= 1 else f"{self.prob:.0%} of the samples"
        return f"{self._reason}, so it runs as it is on the CPU, for {share}"

    @property
    def is_thread_safe(self) -> bool:
        return True

    def call(self, sample: Sample) -> Any:
        if not hasattr(self._copies, "transform"):
            self._copies.transform = copy.deepcopy(self.function)
        given, place = dict(sample.item), sample.item[IMAGE].device
        case = given.pop(CASE)
        result = self._copies.transform(**map_tensors(given, torch.Tensor.cpu))
        return {CASE: case, **map_tensors(dict(result), lambda tensor: tensor.to(place))}

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        coins = Draws(np.array([sample.seed for sample in samples], np.uint64), placed.position).uniform("coin")[0]
        run = functools.partial(super().run, placed=placed, setting=setting)
        return run_where(samples, (coins < self.prob).tolist(), run)
