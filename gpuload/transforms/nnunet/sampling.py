"""Where in a case nnU-Net takes a patch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from gpuload.primitives import geometry
from gpuload.primitives.structs import Array, Mask
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Scope, Volume
from gpuload.transforms.base import RandomTransform
from gpuload.transforms.nnunet.spatial import RotateScaleCrop

# The keys of a case. The first two are the names that nnU-Net's own transforms take.
IMAGE, LABEL = "image", "segmentation"
# Flat indices of the voxels that can be a centre, group after group, and the bounds of the groups. There is a group for
# each class or region that the case has, and a last one for the annotated voxels, which is empty with no ignore label.
CENTRES, GROUP_BOUNDS = "centres", "group bounds"

# The label of the voxels outside the volume, and outside the image's nonzero mask.
OUTSIDE = -1


def _centre(centres: Array, bounds: Sequence[int], is_forced: bool, class_draw: float, voxel_draw: float) -> int:
    """The flat index of a row's centre, or -1 if its box may lie anywhere."""
    classes = len(bounds) - 2
    group = int(class_draw * classes) if is_forced else classes
    first, end = bounds[group], bounds[group + 1]
    return int(centres[first + int(voxel_draw * (end - first))]) if end > first else -1


class SamplePatch(RandomTransform):
    """Draws a box of `box_size` that may overhang the case, so that a patch of `patch_size` in it reaches every edge.

    A row that is `forced`, by its place in the batch or else with `forced_prob`, is centred on a voxel of a class that
    the case has. The other rows are centred on an annotated voxel if the case lists those, and else lie anywhere.
    A 2D box is cut from one slice. `image_cut` and `label_cut` go on to cut the patch; without them it is the box.
    """

    box_size: Sequence[int]
    patch_size: Sequence[int]
    _: KW_ONLY
    forced: Sequence[bool] = ()
    forced_prob: float = 0.0
    image_cut: RotateScaleCrop | None = None
    label_cut: RotateScaleCrop | None = None

    @property
    def name(self) -> str:
        return "SamplePatch" if self.image_cut is None else "SamplePatch with RotateScaleCrop"

    @property
    def takes_mask(self) -> bool:
        return False

    def _forced_rows(self, scope: Scope) -> Mask:
        if self.forced:
            return np.asarray(np.array(self.forced)[scope.rows.slot % len(self.forced)])
        return np.asarray(scope.draws.uniform("forced")[0] < self.forced_prob)

    def _corners(self, scope: Scope, shape: Array, flat: Array) -> Array:
        box, patch = (np.array([1, *size][-3:])[:, None] for size in (self.box_size, self.patch_size))
        overhang = -((np.minimum(patch, shape) - box) // 2)
        anywhere = scope.draws.integers("corner", -overhang, shape + overhang - box, count=3)
        line, z = np.divmod(flat, shape[2])
        # As in nnU-Net, a centred box is held back at the low edges alone.
        centred = np.maximum(np.stack([*np.divmod(line, shape[1]), z]) - box // 2, -overhang)
        return np.where(flat >= 0, centred, anywhere)

    def _cut(self, volume: Volume, corner: Array, then: RotateScaleCrop | None, fill: int) -> Volume:
        box, start = np.array(self.box_size)[:, None], corner
        if len(box) == 2:
            one_slice = np.concatenate([np.ones_like(corner[:1]), volume.shape[1:]])
            volume, start = geometry.crop(volume, corner * [[1], [0], [0]], one_slice).but(ndim=2), corner[1:]
        if then is not None and then.fill == fill:
            return then.cut(volume, start, box).noted(corner=corner)
        padded = geometry.window(volume, start, box, value=fill).noted(corner=corner)
        return padded if then is None else then.apply(padded)

    def lower(self, trace: Trace) -> None:
        scope, image, label = trace.scope, trace[IMAGE], trace[LABEL]
        listed = (np.asarray(trace.values.pop(key)) for key in (CENTRES, GROUP_BOUNDS))
        draws = scope.draws.uniform("centre", count=2).tolist()
        flat = np.array(list(map(_centre, *listed, self._forced_rows(scope).tolist(), *draws)))
        corner = self._corners(scope, image.shape, flat)
        trace[IMAGE] = self._cut(image, corner, self.image_cut, 0)
        trace[LABEL] = self._cut(label, corner, self.label_cut, OUTSIDE)
