"""`gpuload nnunet train`, run for a few iterations."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from nnunetv2.run import run_training
from typer.testing import CliRunner

from gpuload.cli import app
from gpuload.nnunet.batches import Batches
from tests.nnunet.folders import NAME, write_dataset

# The final validation is left out. It does not use the loaders, and its pools of processes take long to start.
TRAINERS = """
import os
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Brief(nnUNetTrainer):
    def initialize(self):
        self.num_epochs = int(os.environ["EPOCHS"])
        self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 3, 1
        super().initialize()

    def plot_network_architecture(self):
        pass

    def perform_actual_validation(self, save_probabilities=False):
        print("validation with", save_probabilities)
"""

# nnU-Net's search for a trainer imports its Primus trainers, which need torchvision. Tests do without it.
WITHOUT_PRIMUS = """
import sys, types
sys.modules["nnunetv2.training.nnUNetTrainer.primus.primus_trainers"] = types.ModuleType("primus_trainers")
"""
OURS = "from gpuload.cli import main; main()"
THEIRS = "sys.modules['gpuload'] = None; from nnunetv2.run.run_training import run_training_entry as main; main()"


def test_it_trains_and_the_stock_command_continues_without_gpuload(root):
    folder = write_dataset(root)
    (root / "trainers").mkdir()
    (root / "trainers" / "brief.py").write_text(TRAINERS)
    arguments = ["901", "3d_fullres", "0", "-tr", "Brief", "-p", "nnUNetPlans", "-device", "cpu", "--npz"]
    before = sorted(folder.parent.rglob("*"))

    def run(program, epochs, *given):
        variables = os.environ | {"nnUNet_extTrainer": str(root / "trainers"), "EPOCHS": str(epochs)}
        command = [sys.executable, "-c", WITHOUT_PRIMUS + program, *given]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    said = run(OURS, 1, "nnunet", "train", "--vram-budget", "7MB", *arguments, "--host-budget=0")
    assert "gpuload makes the training batches" in said and "4.8 MiB" in said and "validation with True" in said
    assert sorted(folder.parent.rglob("*")) == before
    results = root / "results" / NAME / "Brief__nnUNetPlans__3d_fullres" / "fold_0"
    assert "gpuload" in json.loads((results / "debug.json").read_text())["dataloader_train"]

    said = run(THEIRS, 2, *arguments, "--c")
    assert "Epoch 1" in said and "Epoch 0" not in said
    checkpoint = torch.load(results / "checkpoint_final.pth", weights_only=False)
    assert checkpoint["trainer_name"] == "Brief" and len(checkpoint["logging"]["train_losses"]) == 2


def test_each_process_of_num_gpus_is_fed(root, monkeypatch):
    """The ranks need NCCL, so this runs what they would be sent, as a fresh process finds it, up to its trainer."""
    write_dataset(root)
    sent, trainers = [], []
    monkeypatch.setattr(run_training.mp, "spawn", lambda *call, args, **_: sent.append(pickle.dumps((*call, args))))
    for name in ("set_num_threads", "set_num_interop_threads"):
        monkeypatch.setattr(torch, name, lambda _: None)
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", "0")
    given = ["nnunet", "train", "901", "3d_fullres", "0", "-num_gpus", "2", "--host-budget", "7MB"]
    assert CliRunner().invoke(app, given, catch_exceptions=False).exit_code == 0

    def build_trainer(rank, *arguments):
        trainers.append(run_training.get_trainer_from_args(*arguments[:5], device=torch.device("cpu")))

    monkeypatch.setattr(run_training, "run_ddp", build_trainer)
    function, arguments = pickle.loads(*sent)
    function(1, *arguments)
    trainers[0]._set_batch_size_and_oversample()
    training, _ = trainers[0].get_dataloaders()
    assert isinstance(training, Batches) and training.cache.stats().host_budget == 5_000_000


@pytest.mark.parametrize("option", ["--vram-budget", "--host-budget"])
def test_a_bad_budget_is_refused_at_once(option):
    result = CliRunner().invoke(app, ["nnunet", "train", "901", "2d", "0", option, "plenty"])
    assert result.exit_code == 2 and "plenty" in result.output
