"""How a launch is cut into a GPU's blocks, for the entry points in kernels/launch.h."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from gpuload.backend.device import Kernel
from gpuload.backend.variant import Extent, Variant

_RUN, _GATHER_THREADS = 4, 256  # as in kernels/
_GRID_LIMIT = 65535  # on a grid's second and third axis
_TILE_THREADS, _LINE_THREADS = 128, 256
_LONGEST_WHOLE_LINE = 64  # in runs

Dimensions = tuple[int, int, int]


class Shape(NamedTuple):
    """A grid less its rows, its block, and the three numbers that the kernel is given."""

    grid: tuple[int, int]
    block: Dimensions
    numbers: Dimensions


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tile(x: int, y: int, runs: int) -> Dimensions:
    """A small cube, which keeps the reads of a warp or a filter close together."""
    along_x = min(4, _power_of_two(x))
    along_z = min(8 if y > 1 else _TILE_THREADS // along_x, _power_of_two(runs))
    return along_z, _TILE_THREADS // (along_z * along_x), along_x


def _lines(x: int, y: int, runs: int) -> Dimensions:
    """Whole lines. Each cut in an unaligned line makes two blocks fetch one sector, which is dear over PCIe."""
    along_z = runs if runs <= _LONGEST_WHOLE_LINE else min(_LINE_THREADS // _power_of_two(min(y, 8)), runs)
    lines = _power_of_two(_LINE_THREADS // along_z + 1) // 2
    along_y = min(lines, _power_of_two(y))
    return along_z, along_y, min(lines // along_y, _power_of_two(x), 64)


@lru_cache(maxsize=1024)
def launch_shape(entry: str, x: int, y: int, z: int, tiled: bool = True) -> Shape:
    if entry == "gather":
        return Shape((y, x), (_GATHER_THREADS, 1, 1), (x, y, z))
    runs = -(-z // _RUN)
    along_z, along_y, along_x = block = (_tile if tiled or x > _GRID_LIMIT else _lines)(x, y, runs)
    if x > along_x * _GRID_LIMIT:
        raise ValueError(f"on a GPU, the first of three axes may have {along_x * _GRID_LIMIT} voxels at most, got {x}")
    # A GPU has no instruction that divides. For n below 2^31, n // pieces is n * factor >> shift.
    pieces = -(-runs // along_z)
    shift = 31 + (pieces - 1).bit_length()
    return Shape((pieces * -(-y // along_y), -(-x // along_x)), block, (pieces, -(-(1 << shift) // pieces), shift))


def grid_launcher(variant: Variant, function: Any) -> Kernel:
    """Launches `function(grid, block, arguments, stream=)`, in several grids where one cannot hold all rows."""
    entry, tiled, row_bytes = variant.entry, variant.tiled, variant.row_bytes

    def launch(table: int, extent: Extent, buffers: list[int], stream: Any) -> None:
        rows, x, y, z, _ = extent
        grid, block, numbers = launch_shape(entry, x, y, z, tiled)
        for first in range(0, rows, _GRID_LIMIT):
            arguments = (table + first * row_bytes, *numbers, *buffers)  # CuPy passes an int as 64 bits
            function((*grid, min(rows - first, _GRID_LIMIT)), block, arguments, stream=stream)

    return launch
