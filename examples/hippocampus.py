"""A usual MONAI segmentation script, with validation, Invertd and saving. `--wrap` adds gpuload's two lines.

python examples/hippocampus.py Task04_Hippocampus masks --wrap
"""

import argparse
import time
from pathlib import Path

import torch
from monai import transforms as M
from monai.data import CacheDataset, DataLoader, Dataset, decollate_batch, load_decathlon_datalist
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism

import gpuload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", type=Path)
parser.add_argument("masks", type=Path)
parser.add_argument("--wrap", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--scans", type=int, default=60)
parser.add_argument("--epochs", type=int, default=8)
options = parser.parse_args()

set_determinism(options.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
files = load_decathlon_datalist(options.task / "dataset.json")[: options.scans]
both, patch = ("image", "label"), (24, 24, 24)


def preparation():
    return [
        M.LoadImaged(both),
        M.EnsureChannelFirstd(both),
        M.Orientationd(both, "LPS"),
        M.Spacingd(both, (1.3, 1.3, 1.3), mode=("bilinear", "nearest")),
        M.ScaleIntensityd("image"),
        M.SpatialPadd(both, patch),
    ]


augmentation = [
    M.RandCropByPosNegLabeld(both, "label", patch, num_samples=2),
    M.RandFlipd(both, 0.5, 0),
    M.RandShiftIntensityd("image", 0.1, prob=0.5),
]
held_out, validation_steps = len(files) // 5, M.Compose(preparation())
training = DataLoader(
    CacheDataset(files[held_out:], M.Compose(preparation() + augmentation)), batch_size=2, shuffle=True
)
validation = DataLoader(Dataset(files[:held_out], validation_steps))

if options.wrap:
    training = gpuload.wrap(training)
    validation = gpuload.wrap(validation)

model = UNet(3, 1, 3, channels=(8, 16, 32), strides=(2, 2), num_res_units=1).to(device)
optimizer, loss = torch.optim.Adam(model.parameters(), 5e-3), DiceCELoss(to_onehot_y=True, softmax=True)
started = time.perf_counter()
for _ in range(options.epochs):
    for batch in training:
        optimizer.zero_grad()
        loss(model(batch["image"].to(device)), batch["label"].to(device)).backward()
        optimizer.step()
print(f"Trained in {time.perf_counter() - started:.1f} s")

finish = M.Compose(
    [
        M.Invertd("pred", validation_steps, orig_keys="image", nearest_interp=False),
        M.AsDiscreted("pred", argmax=True),
        M.SaveImaged("pred", output_dir=options.masks, output_postfix="", separate_folder=False, print_log=False),
    ]
)
dice, load, one_hot = (
    DiceMetric(include_background=False),
    M.LoadImage(ensure_channel_first=True),
    M.AsDiscrete(to_onehot=3),
)
model.eval()
with torch.no_grad():
    for batch in validation:
        batch["pred"] = sliding_window_inference(batch["image"].to(device), patch, 4, model)
        for item in map(finish, decollate_batch(batch)):
            dice(
                [one_hot(item["pred"])], [one_hot(load(item["label"].meta["filename_or_obj"]).to(item["pred"].device))]
            )
print(f"Dice {dice.aggregate().item():.3f}")
