"""What the loader's iterator asks of each way of making batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from gpuload.cache.cache import Cache
from gpuload.loader.order import Pass
from gpuload.plan.report import Plan

# A cursor returns this after its last batch.
END: Any = object()


class Cursor(ABC):
    """Makes the batches of one pass, in order."""

    @abstractmethod
    def batch(self, number: int) -> Any:
        """Returns the batch with that number in the schedule, or END."""

    def has_stale_files(self, number: int) -> bool:
        """Whether a file of that batch has changed. The cache has then let go of it, and needs a new cursor."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Stops whatever works ahead for this pass."""


class Fetcher(ABC):
    """Makes batches out of indices: from a cache with kernels, or with the dataset's own code. It outlives passes."""

    cache: Cache
    is_fused = True
    # Whether `open` needs a real loader of torch's, and whether its cursors must be asked about their files.
    uses_torch_loader = False

    @property
    def watches_files(self) -> bool:
        return False

    @property
    def watches_functions(self) -> bool:
        """Whether a function of the user's runs as a kernel, and reads variables that the script may change."""
        return False

    def follow_functions(self) -> bool:
        """Drops what was planned if such a function has changed or gone back to Python, and returns whether it has."""
        return False

    @property
    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def open(self, run: Pass, first: int, loader: Any) -> Cursor:
        """Returns a cursor that starts at batch `first` of the schedule. `loader` has the script's settings."""

    @abstractmethod
    def close(self) -> None:
        """Stops the threads and workers, and lets go of what was planned. The cache stays."""
