"""Grid distortion: each axis is cut into cells, and each cell is stretched or squeezed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuload.backend import check_device
from gpuload.primitives.resample import displace
from gpuload.primitives.structs import Array, Struct, f32, i32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Interval, as_tuple, interval, is_number, per_axis, require, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform
from gpuload.transforms.spatial.sampling import (
    Mode,
    Resampling,
    check_modes,
    require_plane_or_volume,
    spline_shift,
)
from gpuload.transforms.utility.types import Place, sent_to


class _Distorting(Resampling):
    def check(self) -> None:
        given = self.arguments
        check_modes(given["mode"], given["padding_mode"], splines=True)
        check_device(given["device"])
        whole_numbers("num_cells", given["num_cells"], least=1)

    def cells(self, volume: Volume) -> Array:
        """The number on each axis, (ndim, 1)."""
        require_plane_or_volume(volume)
        return per_axis(volume, "num_cells", self.arguments["num_cells"]).astype(np.int64)

    def distorted(self, volume: Volume, stretch: Array) -> Volume:
        """`stretch` is (ndim, the most cells + 1, rows or 1). One more cell holds what the division leaves over."""
        cells, lengths = self.cells(volume)[:, None], volume.shape[:, None]
        number, size = np.arange(stretch.shape[1] + 1)[:, None], lengths // cells
        stretch = np.concatenate([stretch, stretch[:, :1]], axis=1)
        reach, count = size * stretch, np.minimum(size, lengths - number * size)
        first = reach.cumsum(axis=1) - reach
        step = np.where(count < size, lengths - first, reach) / np.maximum(count - 1, 1)
        # As in MONAI, where more than one cell's worth is left over, the rest reads the first voxel.
        first, step = (np.where((number <= cells) & (size > 0), part, 0) for part in (first, step))
        first += spline_shift(volume, self.arguments["mode"])[:, None]
        unused = ((3 - volume.ndim, 0), (0, 0), (0, 0))
        tables = {"first": f32(np.pad(first, unused)), "step": f32(np.pad(step, unused))}
        locator = Struct("CellMap", len(number), cell=i32(volume.on_all_axes(np.maximum(size[:, 0], 1), 1)), **tables)
        result = displace(volume, locator, volume.extent, self.sampler(volume))
        return sent_to(result, self.arguments["device"])


class GridDistortion(_Distorting):
    """Cuts each axis into `num_cells` cells, and reads each over its length times its entry in `distort_steps`.

    Each axis needs one entry more than it has cells, for what is left over. The image's affine stays as it is.
    """

    num_cells: Sequence[int] | int
    distort_steps: Sequence[Sequence[float]]
    mode: Mode = None
    padding_mode: str = "border"
    device: Place = None

    call_order = ("distort_steps", "mode", "padding_mode")

    def check(self) -> None:
        super().check()
        finite = all(is_number(step) for steps in as_tuple(self.distort_steps) for step in as_tuple(steps))
        require(finite, f"distort_steps takes finite numbers for each axis, got {self.distort_steps!r}")

    def apply(self, volume: Volume) -> Volume:
        counts, given = self.cells(volume)[:, 0] + 1, [as_tuple(steps) for steps in as_tuple(self.distort_steps)]
        fits = len(given) == volume.ndim and bool((counts <= [len(steps) for steps in given]).all())
        volume.require(fits, lambda _: f"its axes need {counts.tolist()} entries in distort_steps")
        stretch = np.ones((volume.ndim, counts.max(), 1))
        for axis, count in enumerate(counts):
            stretch[axis, :count, 0] = given[axis][:count]
        return self.distorted(volume, stretch)


class GridDistortiond(DictForm, form=GridDistortion, per_key="mode padding_mode"): ...


class RandGridDistortion(_Distorting, RandomTransform):
    """Distorts as GridDistortion does, with each entry of `distort_steps` 1 plus a draw from `distort_limit`."""

    num_cells: Sequence[int] | int = 5
    prob: float = 0.1
    distort_limit: Interval = (-0.03, 0.03)
    mode: Mode = None
    padding_mode: str = "border"
    device: Place = None

    call_order = ("mode", "padding_mode")

    def check(self) -> None:
        super().check()
        interval("distort_limit", self.distort_limit)

    def apply(self, volume: Volume) -> Volume:
        count, limits = int(self.cells(volume).max()) + 1, interval("distort_limit", self.distort_limit)
        stretch = 1 + volume.scope.draws.uniform("steps", *limits, volume.ndim * count).reshape(volume.ndim, count, -1)
        return self.distorted(volume, stretch).noted(distort_steps=stretch)


class RandGridDistortiond(DictForm, form=RandGridDistortion, per_key="mode padding_mode"): ...
