"""The scripts in examples/."""

import ast
import re
import runpy
import sys

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

import gpuload
from tests.launching import ROOT, run_script


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one in this process, and gives its output and its variables."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments, as_main=True):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        variables = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__" if as_main else None)
        return capsys.readouterr().out, variables

    return run


def has_learnt(output):
    """Guessing the share of foreground everywhere has a loss of 0.6."""
    return float(re.findall(r"validation loss (\S+)", output)[-1]) < 0.55


@pytest.mark.parametrize(
    ("name", "arguments", "ranks"),
    [("ddp.py", [], 2), ("with_accelerate.py", [], 2), ("with_lightning.py", ["--devices=2"], None)],
)
def test_on_two_ranks(tmp_path, name, arguments, ranks):
    assert has_learnt(run_script(f"examples/{name}", tmp_path, *arguments, ranks=ranks, ACCELERATE_USE_CPU="1"))
    if name == "with_accelerate.py":
        assert torch.load(tmp_path / "custom_checkpoint_0.pkl") == {"seed": 0, "epoch": 5, "batch": 0}


def test_supervised_trainer(example):
    torch.manual_seed(0)
    output, variables = example("with_supervised_trainer.py")
    assert has_learnt(output)
    assert variables["training"].state_dict()["epoch"] == 5


@pytest.mark.parametrize("stop", [{"max_steps": 8}, {"max_epochs": 1}], ids=["mid-epoch", "between epochs"])
def test_lightning_resumes_with_the_same_batches(example, tmp_path, stop):
    from lightning.pytorch.callbacks import ModelCheckpoint

    script = example("with_lightning.py", as_main=False)[1]

    def fit(checkpoint=None, **options):
        seen = []

        class Watched(script["Segmenter"]):
            def training_step(self, batch):
                seen.append(batch["image"].as_tensor().cpu())
                return super().training_step(batch)

        script["trainer"](tmp_path, devices=1, **options).fit(Watched(), *script["loaders"](), ckpt_path=checkpoint)
        return seen

    whole = fit(max_epochs=3, enable_checkpointing=False)
    saving = ModelCheckpoint(tmp_path, "stopped", every_n_train_steps=stop.get("max_steps"))
    resumed = fit(callbacks=saving, **stop) + fit(tmp_path / "stopped.ckpt", max_epochs=3, enable_checkpointing=False)
    assert len(whole) == 18
    assert not torch.equal(torch.cat(whole[:6]), torch.cat(whole[6:12]))
    assert torch.equal(torch.cat(resumed), torch.cat(whole))


def test_a_segmentation_script_learns_and_saves_on_the_scans_grids(example, shared, tmp_path, monkeypatch):
    for flag in ("deterministic", "benchmark"):  # which the script's set_determinism changes
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    monkeypatch.setattr("monai.utils.misc._seed", None)
    task = shared / "data/Task04_Hippocampus"
    output, variables = example("hippocampus.py", task, tmp_path, "--wrap", "--scans=20", "--epochs=12")
    assert variables["training"].plan.fallbacks == variables["validation"].plan.fallbacks == []
    assert float(output.split("Dice")[1]) > 0.5
    assert len(list(tmp_path.iterdir())) == 4
    for path in tmp_path.iterdir():
        mask, scan = nibabel.load(path), nibabel.load(task / "imagesTr" / path.name)
        assert mask.shape == scan.shape
        np.testing.assert_allclose(mask.affine, scan.affine, atol=1e-5)


def test_the_override_for_bundles_in_the_docs():
    [(name, value)] = re.findall(r'--(train#\S+) "(.*)"', (ROOT / "docs/wrap.md").read_text())
    loader = {"_target_": "DataLoader", "dataset": {"_target_": "Dataset", "data": [{"id": 7}]}}
    parser = ConfigParser({"train": {"dataloader": loader, "trainer": {"train_data_loader": "@train#dataloader"}}})
    parser.update({name: ast.literal_eval(value)})  # MONAI's command line reads it as a literal.
    wrapped = parser.get_parsed_content(name)
    assert isinstance(wrapped, gpuload.DataLoader) and [int(batch["id"]) for batch in wrapped] == [7]
