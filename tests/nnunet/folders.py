"""A tiny dataset as nnU-Net's preprocessing leaves it, and trainers for it."""

import json
import os

import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2, nnUNetDatasetNumpy
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy import ndimage

import gpuload
from gpuload.interop.nnunet.adapter import NNUNET

NAME = "Dataset901_Tiny"
# One case is smaller than the patch, one is far larger, one lacks a class, and one has no foreground.
SHAPES = [(14, 19, 15), (6, 9, 20), (30, 26, 28), (12, 16, 12), (15, 15, 17), (13, 18, 14)]
CLASSES = {"background": 0, "outer": 1, "inner": 2}
LABELS = {
    "classes": CLASSES,
    "regions": {"background": 0, "whole": [1, 2], "inner": 2},
    "ignore": CLASSES | {"ignore": 3},
    "regions and ignore": {"background": 0, "whole": [1, 2], "inner": 2, "ignore": 3},
}


def case(index, channels=1, ignore=False):
    """A smooth image that shows its label. The label is -1 in one corner, as outside a nonzero mask."""
    shape, rng = SHAPES[index], np.random.default_rng(index)
    centre = np.multiply(shape, rng.uniform(0.3, 0.8, 3))
    distance = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1)
    label = ((distance < 5) * (index != 4) + 1 * (distance < 2.5) * (index not in (3, 4))).astype(np.int16)
    label[:3, :4] = np.where(label[:3, :4], label[:3, :4], -1)
    image = ndimage.gaussian_filter(rng.normal(0, 3, (channels, *shape)), (0, 1, 1, 1)) + label
    if ignore:
        label[:, :, : shape[2] // 2] = 3
    return image.astype(np.float32), label[None]


def configuration(patch, strides, batch_size, mask, features=4):
    ndim, stages = len(patch), len(strides)
    network = {
        "n_stages": stages,
        "features_per_stage": [min(features << stage, 320) for stage in range(stages)],
        "conv_op": f"torch.nn.Conv{ndim}d",
        "kernel_sizes": [[3] * ndim] * stages,
        "strides": strides,
        "n_conv_per_stage": [1] * stages,
        "n_conv_per_stage_decoder": [1] * (stages - 1),
    }
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": network,
        "_kw_requires_import": ["conv_op"],
    }
    sizes = {"patch_size": patch, "batch_size": batch_size, "use_mask_for_norm": mask, "batch_dice": False}
    return {"data_identifier": "cases", "architecture": architecture, **sizes}


def write_dataset(root, labels="classes", npz=False, mask=(False,), cases=None, fullres=None):
    """Returns the folder of the cases. The image has a channel for each entry of `mask`.

    The benchmarks bring six `cases` and a `fullres` configuration of their own.
    """
    base, mask = root / "preprocessed" / NAME, list(mask)
    (base / "cases").mkdir(parents=True)
    description = {"labels": LABELS[labels], "channel_names": dict(enumerate("MR"[: len(mask)])), "file_ending": ".nii"}
    if "regions" in labels:
        description["regions_class_order"] = [1, 2]
    manager = LabelManager(description["labels"], description.get("regions_class_order"))
    wanted = [*(manager.foreground_regions if manager.has_regions else manager.foreground_labels)]
    wanted += [[-1, *manager.all_labels]] * manager.has_ignore_label
    fullres = fullres or configuration([12, 16, 12], [[1, 1, 1], [2, 2, 2], [2, 2, 1], [1, 1, 1]], 2, mask)
    names = [f"case_{index}" for index in range(len(SHAPES))]
    cases = cases or (case(index, len(mask), manager.has_ignore_label) for index in range(len(names)))
    for name, (image, label) in zip(names, cases, strict=True):
        properties = {"class_locations": DefaultPreprocessor._sample_foreground_locations(label, wanted)}
        if npz:
            nnUNetDatasetNumpy.save_case(image, label, properties, str(base / "cases" / name))
        else:
            blocks, chunks = comp_blosc2_params(image.shape, fullres["patch_size"])
            nnUNetDatasetBlosc2.save_case(image, label, properties, str(base / "cases" / name), chunks, blocks)

    configurations = {
        "2d": configuration([16, 12], [[1, 1], [2, 2], [2, 2]], 6, mask),
        "3d_lowres": fullres,
        "3d_fullres": fullres,
        "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
        "thin": configuration([4, 16, 16], [[1, 1, 1], [1, 2, 2], [2, 2, 2]], 3, mask),
    }
    files = {
        "nnUNetPlans": {"dataset_name": NAME, "plans_name": "nnUNetPlans", "configurations": configurations},
        "dataset": description,
        "dataset_fingerprint": {},
        "splits_final": [{"train": names[:5], "val": [names[1], names[5]]}],
    }
    for name, content in files.items():
        (base / f"{name}.json").write_text(json.dumps(content))
    return base / "cases"


def write_previous_stage(trainer):
    """The earlier stage's predictions are the labels, moved by one voxel."""
    os.makedirs(folder := trainer.folder_with_segs_from_previous_stage)
    for index in range(len(SHAPES)):
        predicted = np.roll(case(index)[1][0].clip(0), 1, axis=1).astype(np.uint8)
        nnUNetDatasetBlosc2.save_seg(predicted, os.path.join(folder, f"case_{index}"))


def environment(root):
    folders = {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}
    return folders | {"nnUNet_n_proc_DA": "0", "nnUNet_compile": "0"}


def trainer_for(root, name="3d_fullres", kind=nnUNetTrainer, device="cpu"):
    """A trainer for the configuration `name`, as it is when it asks for its loaders, but with no network."""
    plans, dataset = (
        json.loads((root / "preprocessed" / NAME / f"{file}.json").read_text()) for file in ("nnUNetPlans", "dataset")
    )
    trainer = kind(plans | {"continue_training": False}, name, 0, dataset, torch.device(device))
    trainer._set_batch_size_and_oversample()
    if trainer.is_cascaded:
        write_previous_stage(trainer)
    return trainer


def dataset_for(loader, device="cpu"):
    """What gpuload makes of an nnUNetDataLoader."""
    contents = NNUNET.contents(loader._data, loader)
    recipe = NNUNET.translate(contents.recipes[None], contents.data)
    return gpuload.CacheDataset(contents.data, recipe, device=device, progress=False)
