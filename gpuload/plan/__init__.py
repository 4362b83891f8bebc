"""Splits a recipe into the head that is cached and the tail that runs for every batch, and explains the result."""

from gpuload.plan.split import Split

__all__ = ["Split"]
