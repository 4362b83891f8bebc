"""MONAI's artefacts of k-space: Gibbs ringing and spikes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuload.primitives import fourier, pointwise
from gpuload.primitives.structs import Array, Struct, f32, f64
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, is_number, require, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm, RandomTransform

# MONAI's default spike has this multiple of the spectrum's mean log magnitude, and a random one a share of that.
_USUAL_LEVEL, _USUAL_SHARES = 2.5, (0.95, 1.1)


def as_real(result: Volume, before: Volume) -> Volume:
    """Gives a filtered volume the type that torch.fft would: float64 stays, and all else becomes float32."""
    return pointwise.typed(result, before, torch.float64 if before.dtype == torch.float64 else torch.float32, True)


def _ringing(volume: Volume, alpha: Array) -> Volume:
    radius = (1 - alpha) * volume.shape.max(axis=0) * np.sqrt(2) / 2
    reach = np.rint(4 * radius**2)  # squared diameters are whole numbers; rounding decides one that lies on the edge
    response = Struct("LowPass", reach=f64(reach - (np.sqrt(reach / 4) > radius)))
    return as_real(fourier.filtered([(volume, response)], volume.ndim), volume)


class GibbsNoise(ArrayTransform):
    """Gives edges Gibbs ringing, by cutting off high frequencies: few with `alpha` 0, and all with 1."""

    alpha: float = 0.1

    def check(self) -> None:
        require(is_number(self.alpha) and 0 <= self.alpha <= 1, f"alpha must be between 0 and 1, got {self.alpha!r}")

    def apply(self, volume: Volume) -> Volume:
        return _ringing(volume, f64(self.alpha))


class _GibbsKeys(GibbsNoise):
    """Gives the keys Gibbs ringing, by cutting off high frequencies: few with `alpha` 0, and all with 1."""

    alpha: float = 0.5


class GibbsNoised(DictForm, form=_GibbsKeys): ...


class RandGibbsNoise(RandomTransform):
    """Gives Gibbs ringing of a strength drawn from `alpha`, the same for all keys. One number means from 0 up to it."""

    prob: float = 0.1
    alpha: Sequence[float] | float = (0.0, 1.0)

    def check(self) -> None:
        ends = as_tuple(self.alpha)
        fits = len(ends) in (1, 2) and all(is_number(end) and 0 <= end <= 1 for end in ends) and ends[0] <= ends[-1]
        require(fits, f"alpha must be a number or a rising pair, between 0 and 1, got {self.alpha!r}")

    def apply(self, volume: Volume) -> Volume:
        low, high = (0, *as_tuple(self.alpha))[-2:]
        alpha = volume.scope.draws.uniform("alpha", low, high)[0]
        return _ringing(volume.noted(alpha=alpha), alpha)


class RandGibbsNoised(DictForm, form=RandGibbsNoise): ...


def _spiked(volume: Volume, at: Array, counts: Array, levels: Array, is_relative: bool) -> Volume:
    """Gives the centred spectrum the log magnitudes `levels` (groups, most, rows) at (groups, most, ndim, rows).

    Levels that are relative are multiples of the channel's mean log magnitude.
    """
    volume.require(volume.ndim > 1, lambda _: "a spike needs two or three axes after the channel axis")
    spectrum = fourier.transform(volume, volume.ndim)
    level = fourier.magnitude_statistics(spectrum, logarithm=True).mean if is_relative else pointwise.per_channel(0)
    spikes = fourier.frequencies(volume, np.pad(at, ((0, 0), (0, 0), (3 - volume.ndim, 0), (0, 0))), counts)
    fields = {"gain": f32(levels * is_relative), "offset": f32(levels * (not is_relative))}

    def sink(shape: Array, **memory: Any) -> Struct:
        return Struct("SetSpikes", *at.shape[:2], shape=shape, **fields, spikes=spikes, level=level, **memory)

    return fourier.with_spikes(spectrum, sink, spikes, volume.dtype)


class KSpaceSpikeNoise(ArrayTransform):
    """Adds stripes, by setting the log magnitude at `loc` of the centred spectrum to `k_intensity`.

    `loc` is one position or several, each with or without a channel in front. The default level is 2.5 times the
    channel's mean log magnitude.
    """

    loc: Sequence[Any]
    k_intensity: Sequence[float] | float | None = None

    @property
    def _positions(self) -> list[tuple[int, ...]]:
        given = as_tuple(self.loc)
        return [as_tuple(one) for one in given] if given and not is_number(given[0]) else [given]

    def check(self) -> None:
        positions, levels = self._positions, as_tuple(self.k_intensity)
        require(all(len(one) in (2, 3, 4) for one in positions), f"loc takes 2 to 4 indices a spike, got {self.loc!r}")
        whole_numbers("loc", [index for one in positions for index in one])
        require(
            self.k_intensity is None or (len(levels) == len(positions) and all(map(is_number, levels))),
            f"k_intensity needs a number for each of the {len(positions)} positions in loc, got {self.k_intensity!r}",
        )
        if self.k_intensity is None and not is_number(as_tuple(self.loc)[0]):  # else MONAI mixes the channels up
            in_turn = [one[0] for one in positions] == list(range(len(positions)))
            require(
                in_turn, "a list of positions needs k_intensity, unless they are for the channels 0, 1, ... in turn"
            )

    def _by_channel(self, volume: Volume) -> list[dict[tuple[int, ...], float]]:
        """The level at each position. Of two spikes at one position, the later counts."""
        positions, full = self._positions, volume.full_shape()
        levels = [_USUAL_LEVEL] * len(positions) if self.k_intensity is None else as_tuple(self.k_intensity)
        spikes: list[dict[tuple[int, ...], float]] = [{} for _ in range(volume.channels)]
        for position, level in zip(positions, levels, strict=True):
            fits = len(position) - volume.ndim in (0, 1)
            indices = np.array(position)[:, None]
            volume.require(
                fits and ((indices < full[-len(position) :]) & (indices >= -full[-len(position) :])).all(axis=0),
                lambda row: f"loc={self.loc!r} does not lie inside its shape, {tuple(full[:, row].tolist())}",
            )
            for of_channel in spikes if len(position) == volume.ndim else [spikes[int(position[0])]]:
                of_channel[position[-volume.ndim :]] = level
        return spikes

    def apply(self, volume: Volume) -> Volume:
        spikes = self._by_channel(volume)
        counts = np.array([len(of_channel) for of_channel in spikes])
        at, levels = np.zeros((len(spikes), counts.max(), volume.ndim), int), np.zeros((len(spikes), counts.max()))
        for channel, of_channel in enumerate(spikes):
            for number, (position, level) in enumerate(of_channel.items()):
                at[channel, number], levels[channel, number] = position, level
        return _spiked(volume, at[..., None], counts[:, None], levels[..., None], self.k_intensity is None)


class KSpaceSpikeNoised(DictForm, form=KSpaceSpikeNoise): ...


class RandKSpaceSpikeNoise(RandomTransform):
    """Adds stripes from a spike at a random frequency, anew for each key, and with `channel_wise` for each channel.

    Its log magnitude is drawn from `intensity_range`: one pair, a pair for each channel, or by default 0.95 to 1.1
    times the level of KSpaceSpikeNoise.
    """

    prob: float = 0.1
    intensity_range: Sequence[Any] | None = None
    channel_wise: bool = True

    @property
    def _ranges(self) -> list[tuple[float, ...]]:
        if self.intensity_range is None:
            return [tuple(_USUAL_LEVEL * share for share in _USUAL_SHARES)]
        given = as_tuple(self.intensity_range)
        return [as_tuple(one) for one in given] if given and not is_number(given[0]) else [given]

    def check(self) -> None:
        ranges = self._ranges
        require(
            all(len(ends) == 2 and all(map(is_number, ends)) for ends in ranges),
            f"intensity_range must be a pair of numbers, or a pair for each channel, got {self.intensity_range!r}",
        )
        require(self.channel_wise or len(ranges) == 1, "an intensity_range for each channel needs channel_wise=True")

    def apply(self, volume: Volume) -> Volume:
        draws, channels, (low, high) = volume.scope.draws, volume.channels, f64(self._ranges).T[..., None]
        volume.require(
            len(low) in (1, channels), lambda _: f"it has {channels} channels, but {len(low)} intensity ranges"
        )
        levels = draws.uniform(f"level {volume.key}", low, high, channels)  # as in MONAI, even for a shared position
        groups = channels if self.channel_wise else 1
        at = draws.integers(f"position {volume.key}", 0, np.tile(volume.shape - 1, (groups, 1)), groups * volume.ndim)
        at = np.broadcast_to(at.reshape(groups, volume.ndim, -1), (channels, volume.ndim, volume.scope.count))
        noted = volume.noted(loc=at, k_intensity=levels)
        return _spiked(noted, at[:, None], np.ones((channels, 1)), levels[:, None], self.intensity_range is None)


class RandKSpaceSpikeNoised(DictForm, form=RandKSpaceSpikeNoise): ...
