"""What the checks of files and the transforms must agree on."""

from __future__ import annotations

from collections.abc import Hashable

# Grids closer than this many voxels are one grid.
SAME_GRID = 0.1


def is_label_name(key: Hashable) -> bool:
    return isinstance(key, str) and key.lower() in ("label", "seg", "mask")
