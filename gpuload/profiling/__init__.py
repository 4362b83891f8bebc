"""Shows where the time of a training loop goes."""

from gpuload.profiling.profiler import Profiled, profile
from gpuload.profiling.report import Report

__all__ = ["Profiled", "Report", "profile"]
