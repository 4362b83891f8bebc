"""Putting the channel axis in front."""

from __future__ import annotations

from gpuload.primitives import channels
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import require
from gpuload.transforms.base import ArrayTransform, DictForm

_LOADED_DIMS: dict[str, int | str] = {"last": -1, "none": "no_channel"}


class EnsureChannelFirst(ArrayTransform):
    """Moves the channel axis to the front, or adds one. A bare array needs `channel_dim`: an axis or "no_channel"."""

    strict_check: bool = True
    channel_dim: int | str | None = None

    def check(self) -> None:
        dim = self.channel_dim
        require(
            dim in (None, "no_channel") or isinstance(dim, int), f"channel_dim must be an axis or 'no_channel': {dim!r}"
        )

    @property
    def needs_channel_axis(self) -> bool:
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        axes, dim = list(range(len(volume.full_shape()))), self.channel_dim
        if dim is None:
            dim = _LOADED_DIMS.get(volume.traits.loaded_as)
        volume = volume.but(loaded_as="first")
        if dim == "no_channel":
            return channels.rearranged(volume.changed(), [None, *axes])
        if isinstance(dim, int):
            volume.require(-len(axes) <= dim < len(axes), lambda _: f"it has no axis channel_dim={dim}")
            return channels.rearranged(volume.changed(), [axes.pop(dim), *axes])
        if volume.traits.layout == "first" and volume.history.origin(0).original_affine is None:
            problem = "a bare array does not say where its channels are: give EnsureChannelFirst a channel_dim"
            volume.require(not self.strict_check, lambda _: f"{problem}, such as 'no_channel' or -1")
            volume.scope.setting.warn_once(problem)
        return volume.changed().but(layout="first")


class EnsureChannelFirstd(DictForm, form=EnsureChannelFirst, order="strict_check allow_missing_keys channel_dim"): ...


class AddChannel(ArrayTransform):
    """Adds a channel axis of length 1 in front. From older tutorials; EnsureChannelFirst has replaced it."""

    @property
    def needs_channel_axis(self) -> bool:
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        return EnsureChannelFirst(channel_dim="no_channel").apply(volume)


class AddChanneld(DictForm, form=AddChannel): ...
