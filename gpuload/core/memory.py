"""What this process has of the machine: its RAM, its cores and its disks."""

from __future__ import annotations

import os
from pathlib import Path

import psutil
import torch

_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "squashfs", "apfs")


def _cgroup_limits(root: Path, membership: Path) -> list[tuple[int, int]]:
    """(limit, room left) of each memory cgroup above this process, in either version of the interface."""
    groups = dict(line.split(":", 2)[1:] for line in membership.read_text().splitlines()) if membership.exists() else {}
    limits = []
    for controller, limit_file, usage_file, reclaimable in _CGROUP_FILES:
        own = Path(groups.get(controller, "/").lstrip("/"))
        for folder in (root / controller / group for group in (own, *own.parents)):
            try:
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group, or the limit reads "max"
                continue
            limits.append((limit, max(0, limit - usage + int(counters.get(reclaimable, 0)))))
    return limits


def ram(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> tuple[int, int]:
    """Total and available bytes, within any cgroup limit."""
    machine = psutil.virtual_memory()
    totals, rooms = zip((machine.total, machine.available), *_cgroup_limits(root, membership), strict=True)
    return min(totals), min(rooms)


def is_on_local_disk(path: str) -> bool:
    """Whether a file is reached without a network, by the type of its file system."""
    real = Path(path).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in _LOCAL_FILE_SYSTEMS


def ranks_on_node() -> int:
    launched = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE", "")
    if launched.isdigit():
        return max(1, int(launched))
    # Launchers that set neither start one rank per GPU.
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return min(world, torch.cuda.device_count() or world)


def cores() -> int:
    """This rank's share of the cores."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(usable, (os.cpu_count() or 1) // ranks_on_node()))
