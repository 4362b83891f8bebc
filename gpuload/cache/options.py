"""Moved to gpuload.core.options."""

from gpuload.core.options import Options

__all__ = ["Options"]
