"""Filters. In a separable one, each axis but the last costs a pass, and the last joins the expression."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from gpuload.primitives import geometry, pointwise
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.source import EYE
from gpuload.primitives.structs import Array, Struct, f32, f64, i32
from gpuload.primitives.volume import Volume

APPROXIMATIONS = ("erf", "sampled", "scalespace")

_TAPS_AT_A_TIME = 8  # so that filters of a like width share a kernel


def along(volume: Volume, axis: int, taps: Array, radius: Array) -> Volume:
    """Filters one of the kernels' three axes with symmetric `taps` (distance, rows). Pads with zeros."""
    volume = volume.cheap()
    fields = {"along": i32(EYE[axis]), "length": i32(volume.extent[axis]), "radius": i32(radius)}
    node = Struct("AxisFilter", len(taps), costly=True, **fields, taps=f32(taps), inner=volume.active)
    return volume.becomes(node).but(dtype=torch.float32)


def separable(volume: Volume, taps: Array, radius: Array) -> Volume:
    """Symmetric `taps` (distance, ndim, rows), of which `radius` (ndim, rows) count on each side. Pads with zeros."""
    result = assert_finite(volume)
    for own, axis in enumerate(range(3 - volume.ndim, 3)):
        result = along(result, axis, taps[:, own], radius[own])
    return pointwise.typed(result, volume, torch.float32, exact=True)


def _radius(sigma: ArrayLike, truncated: float) -> Array:
    return np.asarray(np.maximum(f64(f32(sigma)) * truncated, 0.5) + 0.5).astype(np.int64)


def _gaussian_taps(sigma: Array, count: int, approx: str) -> Array:
    distance = np.arange(count)[:, None, None]
    if approx == "sampled":
        return np.asarray(np.exp(-0.5 * (distance / sigma) ** 2) / (np.sqrt(2 * np.pi) * sigma))
    if approx == "scalespace":  # exp(-t) I_n(t) for t = sigma^2, as an integral over half a turn
        angles = np.linspace(0, np.pi, 2 * count, endpoint=False) + np.pi / (4 * count)
        waves = np.cos(distance[..., None] * angles)
        return np.asarray((np.exp(sigma[..., None] ** 2 * (np.cos(angles) - 1)) * waves).mean(axis=-1))
    edges = (np.arange(count + 1)[:, None, None] - 0.5) / (np.sqrt(2) * np.maximum(sigma, 1e-30))
    return np.diff(torch.erf(torch.from_numpy(edges)).numpy(), axis=0) / 2


def gaussian(
    volume: Volume, sigma: ArrayLike, largest_sigma: float, truncated: float = 4.0, approx: str = "erf"
) -> Volume:
    """Blurs by `sigma` (ndim, rows or 1) into float32. No draw may pass `largest_sigma`, which sizes the kernel."""
    sigma = f64(f32(sigma))
    count = (int(_radius(largest_sigma, truncated)[0]) // _TAPS_AT_A_TIME + 1) * _TAPS_AT_A_TIME
    return separable(volume, _gaussian_taps(sigma, count, approx), np.minimum(_radius(sigma, truncated), count - 1))


def median(volume: Volume, radius: Array) -> Volume:
    """The median within `radius` (ndim, 1) of each voxel, as float32. Beyond the edge, the last voxel is repeated."""
    result = assert_finite(volume)
    if radius.any():
        padded = geometry.pad(result, radius, volume.shape + 2 * radius, "edge").stored(row_major_order=True)
        window = 2 * volume.on_all_axes(radius, 0)[:, 0] + 1
        node = Struct("WindowMedian", *window.tolist(), costly=True, inner=padded.active)
        result = replace(result, fastest=None).becomes(node)
    return pointwise.cast(result.changed(), torch.float32)
