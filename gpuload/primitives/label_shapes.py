"""Notices a label that leaves a recipe with another shape than its image."""

from __future__ import annotations

import numpy as np

from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume


def warn_of_label_shapes(trace: Trace) -> None:
    """`trace` has been through the whole recipe. The usual cause is a step whose keys leave out the label."""
    volumes = [value for key in trace.visible_keys() if isinstance(value := trace.values[key], Volume)]
    for label in (volume for volume in volumes if volume.is_label):
        images = [volume for volume in volumes if not volume.is_label and volume.ndim == label.ndim]
        fits = np.zeros(trace.scope.count, bool)
        for image in images:
            fits |= (image.extent == label.extent).all(axis=0)
        if images and not fits.all():
            row, image = int(fits.argmin()), images[0]
            own, theirs = (np.broadcast_to(v.shape, (v.ndim, len(fits)))[:, row].tolist() for v in (label, image))
            trace.scope.setting.warn_once(
                f"{label.history.origin(row).source}: {label.key!r} leaves the recipe with the shape {own}, but "
                f"{image.key!r} with {theirs}. Check that each spatial step has both among its keys.",
                "label shapes",
            )
