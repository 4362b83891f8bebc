"""TorchIO's loaders under `wrap`, beside the loaders as they were. The figures are CPU time, over all threads."""

import time

import numpy as np
import pytest
import torchio as tio

import gpuload
from benchmarks import synthetic
from benchmarks.machine import DEVICE, synchronize
from benchmarks.scoreboard import Beats, Row

LANDMARKS = {"image": np.linspace(0, 100, 13)}


def usual():
    head = [tio.ToCanonical(), tio.ZNormalization()]
    return head, [tio.RandomFlip(), tio.RandomAffine(), tio.RandomBiasField(), tio.RandomNoise()]


def artefacts():
    """Most of its steps need the whole volume."""
    return [tio.ToCanonical(), tio.CropOrPad((112, 112, 72))], [
        tio.RandomMotion(p=0.2),
        tio.HistogramStandardization(LANDMARKS),
        tio.RandomBiasField(p=0.3),
        tio.ZNormalization(tio.ZNormalization.mean),
        tio.OneOf([tio.RandomGhosting(), tio.RandomSpike(), tio.RandomBlur(), tio.RandomAnisotropy()], p=0.5),
        tio.RandomNoise(p=0.5),
        tio.RandomFlip(),
        tio.OneOf({tio.RandomAffine(): 0.8, tio.RandomElasticDeformation(): 0.2}),
        tio.OneHot(2),
    ]


# The recipe, and the sampler of a Queue.
CASES = {
    "Queue, label sampler": (usual, tio.LabelSampler(48)),
    "Queue, uniform sampler": (usual, tio.UniformSampler(48)),
    "Queue, MRI artefacts": (artefacts, tio.UniformSampler(48)),
    "whole volumes": (usual, None),
}


def loader_of(scans, recipe, sampler, in_memory=False):
    """TorchIO is at its best with the fixed steps done beforehand, and the results kept `in_memory`."""
    subjects = [tio.Subject(image=tio.ScalarImage(scan["image"]), label=tio.LabelMap(scan["label"])) for scan in scans]
    head, tail = recipe()
    if in_memory:
        subjects, head = list(tio.SubjectsDataset(subjects, tio.Compose(head))), []
    dataset = tio.SubjectsDataset(subjects, tio.Compose(head + tail))
    if sampler is None:
        return tio.SubjectsLoader(dataset, batch_size=2, shuffle=True)
    return tio.SubjectsLoader(tio.Queue(dataset, 32, 4, sampler), batch_size=4)


def run(loader, epochs):
    for _ in range(epochs):
        for _batch in loader:
            pass
    synchronize()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("contender", ["gpuload", "TorchIO: from files", "TorchIO: fixed steps done, in memory"])
def test_cpu_time(case, contender, size, benchmark, scoreboard):
    scans = synthetic.head_scans(32 if size == "full" else 8)
    loader, epochs = loader_of(scans, *CASES[case], in_memory="memory" in contender), 3
    if contender == "gpuload":
        loader, epochs = gpuload.wrap(loader, device=DEVICE, seed=0), 15
        assert not loader.plan.fallbacks
        run(loader, 5)  # fills the cache and compiles the kernels
    benchmark.group, started = f"TorchIO, {case}", time.process_time()
    benchmark.pedantic(run, (loader, epochs))
    row = Row(f"CPU time a batch, TorchIO, {case}", "ms", (Beats("TorchIO", 10),) if "Queue" in case else ())
    scoreboard.record(row, contender, 1000 * (time.process_time() - started) / (epochs * len(loader)))
