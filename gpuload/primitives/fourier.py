"""Spectra of volumes. torch.fft makes and inverts them, as passes of the plan, and kernels do the work in between."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpuload.core.dtypes import DTYPES
from gpuload.primitives import pointwise
from gpuload.primitives.reduce import Statistics, assert_finite, statistics
from gpuload.primitives.source import Source, row_major
from gpuload.primitives.structs import Array, Pointer, Struct, i32, i64
from gpuload.primitives.volume import Volume


@dataclass(frozen=True)
class Spectrum:
    """The transform of `volume` along its last `axes` axes, in complex64. Go on with this volume, which is stored."""

    volume: Volume
    axes: int
    data: Pointer

    @property
    def extent(self) -> Array:
        """The frequencies that are stored. The rest of the last axis mirrors them."""
        return _halved(self.volume.extent)

    @property
    def struct(self) -> Struct:
        return Struct("HalfSpectrum", size=i32(self.volume.extent), data=self.data)


def _halved(extent: Array) -> Array:
    return np.concatenate([extent[:2], extent[2:] // 2 + 1])


def _add_pass(spectrum: Spectrum, real: Pointer, work: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
    """Calls `work(voxels, frequencies)` on each run of rows that share a batch and a shape, in the rows of the mask."""
    volume, scope = spectrum.volume, spectrum.volume.scope
    rows = np.arange(scope.count) if scope.mask is None else np.flatnonzero(scope.mask)
    labels = np.concatenate([scope.rows.batch[None], volume.extent])[:, rows]
    firsts = np.flatnonzero(np.diff(labels, prepend=-1).any(axis=0))
    layouts = []
    for pointer, extent, size in ((real, volume.extent, 4), (spectrum.data, spectrum.extent, 8)):
        offsets = pointer.offset[rows] // size
        between = np.diff(offsets, append=0).clip(0)  # of no meaning after a run's last row
        shapes = [np.diff(firsts, append=len(rows)), np.full(len(firsts), volume.channels), *extent[:, rows[firsts]]]
        strides = [between[firsts], *np.broadcast_to(row_major(extent), (4, scope.count))[:, rows[firsts]]]
        layouts.append(zip(np.transpose(shapes).tolist(), np.transpose(strides).tolist(), offsets[firsts].tolist()))  # noqa: B905
    runs: dict[int, list[tuple[tuple[list[int], list[int], int], ...]]] = {}
    for batch, *run in zip(labels[0, firsts].tolist(), *layouts, strict=True):
        runs.setdefault(batch, []).append(tuple(run))

    def call(batch: int, *tensors: torch.Tensor) -> None:
        for run in runs.get(batch, ()):
            pairs = zip(tensors, run, strict=True)
            work(*(t.as_strided(shape, strides, t.storage_offset() + start) for t, (shape, strides, start) in pairs))

    assert real.buffer is not None and spectrum.data.buffer is not None
    scope.program.call(call, [real.buffer, spectrum.data.buffer])


def _float_source(volume: Volume, data: Pointer) -> Source:
    return Source(data, row_major(volume.extent), i64(DTYPES.index(torch.float32)), volume.channels, volume.extent)


def transform(volume: Volume, axes: int) -> Spectrum:
    """The spectrum of each channel along the last `axes` axes."""
    volume, scope, dims = assert_finite(volume), volume.scope, tuple(range(-axes, 0))
    real = scope.allocate(volume.voxels, torch.float32)
    scope.launch(*volume.sink(real, row_major(volume.extent), torch.float32), volume.voxels)
    scope.program.note("store", volume.steps)
    fastest = None if scope.mask is None or volume.fastest is None else np.where(scope.mask, 2, volume.fastest)
    stored = volume.becomes(_float_source(volume, real), steps=frozenset(), fastest=fastest)
    data = scope.allocate(volume.channels * _halved(volume.extent).prod(axis=0), torch.complex64)
    spectrum = Spectrum(stored, axes, data)
    _add_pass(spectrum, real, lambda voxels, frequencies: torch.fft.rfftn(voxels, dim=dims, out=frequencies))
    scope.program.note("torch.fft", frozenset({scope.position}))
    return spectrum


def _inverse(spectrum: Spectrum) -> Volume:
    volume, scope, axes = spectrum.volume, spectrum.volume.scope, spectrum.axes
    real, dims = scope.allocate(volume.voxels, torch.float32), tuple(range(-axes, 0))
    _add_pass(spectrum, real, lambda out, frequencies: torch.fft.irfftn(frequencies, out.shape[-axes:], dims, out=out))
    scope.program.note("torch.fft, inverse", frozenset({scope.position}))
    return volume.becomes(_float_source(volume, real))


def filtered(parts: Iterable[tuple[Volume, Struct]], axes: int) -> Volume:
    """The sum of volumes of one shape, each filtered along its last `axes` axes by a response of kernels/spectrum.h.

    The result has the record and the type of the first, which rows outside the mask keep, and float32 values.
    """
    total = None
    for volume, response in parts:
        spectrum = transform(volume, axes)
        adds, total = total is not None, total or spectrum
        sizes = {"shape": i32(spectrum.extent), "channels": i32(volume.channels), "adds": i32(adds)}
        sink = Struct("FilterSpectrum", **sizes, response=response, source=spectrum.struct, target=total.struct)
        volume.scope.launch(sink, spectrum.extent, volume.voxels)
        volume.scope.program.note("filter the spectrum", frozenset({volume.scope.position}))
    assert total is not None
    return _inverse(total)


def magnitude_statistics(spectrum: Spectrum, logarithm: bool) -> Statistics:
    """Each channel's statistics over the magnitudes of the whole spectrum, or over their logarithms."""
    node = Struct("Magnitudes", str(logarithm).lower(), spectrum=spectrum.struct)
    magnitudes = replace(spectrum.volume, node=node, fastest=None).but(dtype=torch.float32, may_have_nan=False)
    return statistics(magnitudes, channel_wise=True)[1]


def frequencies(volume: Volume, centred: Array, counts: Array) -> Struct:
    """Spikes at positions (groups, most, 3, rows) of the centred spectrum, of which `counts` (groups, rows) are used.

    There is a group for each channel, or one for all.
    """
    at = (centred - volume.extent // 2) % volume.extent
    return Struct("Frequencies", *centred.shape[:2], size=i32(volume.extent), count=i32(counts), at=i32(at))


def with_spikes(spectrum: Spectrum, sink: Callable[..., Struct], spikes: Struct, dtype: torch.dtype) -> Volume:
    """Adds a plane wave for each of `spikes`. `sink(shape, spectrum=, out=)` works out their amplitudes.

    That needs no inverse transform, so a crop that follows pays only for its own voxels.
    """
    volume, scope = spectrum.volume, spectrum.volume.scope
    shape, added = i32([[1], [volume.channels], [1]]), scope.allocate(volume.channels * 8 * spikes["at"].shape[1])
    scope.launch(sink(shape, spectrum=spectrum.struct, out=added), shape, i64(volume.channels))
    scope.program.note("size the spikes", frozenset({scope.position}))
    return pointwise.paint(volume, Struct("PlaneWaves", costly=True, spikes=spikes, added=added), dtype)
