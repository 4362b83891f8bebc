"""Puts gpuload in the place of a trainer's loaders."""

from __future__ import annotations

from typing import Any

from gpuload.core.draws import derive
from gpuload.core.sizes import Budget, Size
from gpuload.datasets.dataset import Folder
from gpuload.interop.nnunet import unknown_version
from gpuload.interop.refusals import Unsupported
from gpuload.transforms.direct import torch_seed

# The attribute of a trainer in which the command leaves its options for `loaders`.
COMMAND_OPTIONS = "gpuload_options"


def stock_loaders(trainer: Any) -> tuple[Any, Any]:
    """The training and validation nnUNetDataLoader, from the trainer's own hooks. Neither reads a case yet."""
    from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
    from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

    trainer.dataset_class = trainer.dataset_class or infer_dataset_class(trainer.preprocessed_dataset_folder)
    configuration, labels = trainer.configuration_manager, trainer.label_manager
    patch, scales = configuration.patch_size, trainer._get_deep_supervision_scales()
    rotation, by_slice, box, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    labelling = {
        "is_cascaded": trainer.is_cascaded,
        "foreground_labels": labels.foreground_labels,
        "regions": labels.foreground_regions if labels.has_regions else None,
        "ignore_label": labels.ignore_label,
    }
    masks = configuration.use_mask_for_norm
    recipes = (
        trainer.get_training_transforms(
            patch, rotation, scales, mirror_axes, by_slice, use_mask_for_norm=masks, **labelling
        ),
        trainer.get_validation_transforms(scales, **labelling),
    )
    forcing = {name: getattr(trainer, name) for name in ("oversample_foreground_percent", "probabilistic_oversampling")}
    training, validation = (
        nnUNetDataLoader(dataset, trainer.batch_size, size, patch, labels, **forcing, transforms=recipe)
        for dataset, size, recipe in zip(trainer.get_tr_and_val_datasets(), (box, patch), recipes, strict=True)
    )
    return training, validation


def _part(size: Size | None, name: str, share: float) -> Size | None:
    """The `share` of a budget. One that is left to gpuload is shared among caches already."""
    budget = None if size is None else Budget.parse(size, name, may_be_auto=name == "vram_budget")
    if budget is None or budget.is_auto:
        return size
    return f"{100 * budget.amount * share:.9f}%" if budget.is_share else int(budget.amount * share)


def _own_loaders(trainer: Any, reason: str) -> tuple[Any, Any]:
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    trainer.print_to_log_file(f"gpuload is not used, and nnU-Net's own workers make the batches: {reason}.")
    training, validation = nnUNetTrainer.get_dataloaders(trainer)
    return training, validation


def loaders(
    trainer: Any,
    *,
    vram_budget: Size | None = None,
    host_budget: Size | None = None,
    cache_dir: Folder | None = None,
    seed: int | None = None,
) -> tuple[Any, Any]:
    """The training and validation iterators of an nnUNetTrainer, for its `get_dataloaders` to return.

    The two share each budget by their numbers of cases. Options of `gpuload nnunet train` win over those given here.
    Where gpuload cannot be sure to make the same batches, or where nnU-Net's workers would serve better, these are
    nnU-Net's own loaders, and the log says why.
    """
    if reason := unknown_version():
        return _own_loaders(trainer, reason)
    if trainer.device.type not in ("cuda", "cpu"):
        return _own_loaders(trainer, f"gpuload has no kernels for {trainer.device.type}")
    from gpuload.interop.nnunet.adapter import NNUNET
    from gpuload.interop.nnunet.cases import NeverUnpacked
    from gpuload.nnunet.batches import Batches

    stock = stock_loaders(trainer)
    try:
        counts = [len(NNUNET.contents(loader._data, loader).data) for loader in stock]
    except Unsupported as lack:
        return _own_loaders(trainer, str(lack))

    options: dict[str, Any] = {"vram_budget": vram_budget, "host_budget": host_budget, "cache_dir": cache_dir}
    options |= getattr(trainer, COMMAND_OPTIONS, {})
    # Ranks may be seeded alike, and a run that is continued must not meet its first batches again.
    seeds = derive(torch_seed() if seed is None else seed, trainer.local_rank, trainer.current_epoch, [0, 1]).tolist()
    made: dict[str, Batches] = {}
    for loader, count, own_seed, purpose in zip(stock, counts, seeds, ("training", "validation"), strict=True):
        share = count / sum(counts)
        budgets: dict[str, Any] = {name: _part(options[name], name, share) for name in ("vram_budget", "host_budget")}
        made[purpose] = Batches(loader, device=trainer.device, **options | budgets, seed=own_seed)
        if reason := made[purpose].why_workers_are_better():
            for batches in made.values():
                batches.close()
            return _own_loaders(trainer, f"for {purpose}, {reason}")

    if trainer.dataset_class is NeverUnpacked.__base__:
        trainer.dataset_class = NeverUnpacked
    for purpose, batches in made.items():
        trainer.print_to_log_file(f"gpuload makes the {purpose} batches. {batches.plan}")
    return made["training"], made["validation"]
