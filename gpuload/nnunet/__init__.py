"""Feeds nnU-Net's trainer. See docs/nnunet.md."""

from gpuload.nnunet.trainer import loaders

__all__ = ["loaders"]
