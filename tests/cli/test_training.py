import pytest
import torch
from monai.metrics import compute_dice
from torch.nn.functional import one_hot

from gpuload.cli.task import Task
from gpuload.cli.training import Trainer, foreground_dice, predict_in_windows
from gpuload.core.errors import DataError

TASK = Task("stripes", [], [], 1, {0: "background", 205: "dim", 420: "bright"}, (1, 1, 1), (16, 16, 16), None)


def stripes():
    label = torch.zeros(2, 1, 16, 16, 16)
    label[0, :, 2:6], label[0, :, 8:12], label[1, :, :, 4:10], label[1, :, :, 12:] = 205, 420, 420, 205
    return {"image": label / 420, "label": label, "case": ["first.nii", "second.nii"]}


def test_training_learns_classes_with_any_values():
    trainer = Trainer(TASK, 40, torch.device("cpu"), seed=0)
    before = trainer.validate([stripes()])
    stretch = trainer.train([stripes()] * 40)
    assert stretch.patches == 80
    assert before < 0.5 < 0.9 < trainer.validate([stripes()])


@pytest.mark.parametrize("value", [1, 300, 999])
def test_an_unlisted_class_names_its_file(value):
    batch = stripes()
    batch["label"][1, 0, 3, 3, 3] = value
    with pytest.raises(DataError, match=rf"second\.nii.*value {value},"):
        Trainer(TASK, 1, torch.device("cpu"), seed=0).train([batch])


@pytest.mark.parametrize("shape", [(8, 8, 4), (9, 23, 17), (16, 15, 5)])
def test_windows_cover_every_voxel(shape):
    def model(windows):
        assert windows.shape[1:] == (3, 8, 8, 4)
        return windows

    image = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal(predict_in_windows(model, image, (8, 8, 4), classes=3), image.argmax(0))


def test_dice_is_monais():
    predicted, label = torch.randint(4, (2, 6, 7, 8), generator=torch.Generator().manual_seed(0))
    label[label == 2] = 0
    expected = compute_dice(*(one_hot(mask, 4).movedim(-1, 0)[None] for mask in (predicted, label)), False)[0]
    assert foreground_dice(predicted, label, 4) == pytest.approx(expected[~expected.isnan()].tolist())
