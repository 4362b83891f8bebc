"""Runs nnU-Net's own training command with gpuload's loaders in its trainer.

The trainer keeps its class, and so its name in the results folder and in the checkpoints.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from gpuload.interop.nnunet import unknown_version
from gpuload.nnunet.trainer import COMMAND_OPTIONS, loaders


@contextmanager
def _feeding(options: Mapping[str, Any]) -> Iterator[None]:
    """Within it, each trainer that nnU-Net's command builds is fed by gpuload."""
    from nnunetv2.run import run_training
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    build = run_training.get_trainer_from_args

    def fed_trainer(*arguments: Any, **named: Any) -> Any:
        trainer = build(*arguments, **named)
        setattr(trainer, COMMAND_OPTIONS, dict(options))
        if type(trainer).get_dataloaders is nnUNetTrainer.get_dataloaders:
            trainer.get_dataloaders = functools.partial(loaders, trainer)
        else:
            trainer.print_to_log_file(
                f"{type(trainer).__name__} has a get_dataloaders of its own, which gpuload leaves as it is. "
                "gpuload makes its batches only if it returns gpuload.nnunet.loaders(self)."
            )
        return trainer

    with mock.patch.object(run_training, "get_trainer_from_args", fed_trainer):
        yield


def _run_rank(options: Mapping[str, Any], *arguments: Any) -> None:
    """The start of each process of `-num_gpus`, which imports nnU-Net afresh."""
    from nnunetv2.run import run_training

    with _feeding(options):
        run_training.run_ddp(*arguments)


def train(arguments: Sequence[str], options: Mapping[str, Any]) -> None:
    """`arguments` are those of nnUNetv2_train, and `options` those of `loaders`."""
    reason = unknown_version()
    from nnunetv2.run import run_training

    with mock.patch.object(sys, "argv", ["gpuload nnunet train", *arguments]):
        if reason:
            print(f"gpuload is not used, and nnU-Net's own workers make the batches: {reason}.", file=sys.stderr)
            run_training.run_training_entry()
            return
        with _feeding(options), mock.patch.object(run_training, "run_ddp", functools.partial(_run_rank, dict(options))):
            run_training.run_training_entry()
