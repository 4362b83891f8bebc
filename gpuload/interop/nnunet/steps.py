"""batchgeneratorsv2's transforms in gpuload's terms. Only the exact classes count, since a subclass may differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.nnunet.seg_to_onehot import MoveSegAsOneHotToDataTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from batchgeneratorsv2.transforms.utils.random import OneOfTransform, RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTransform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform

from gpuload.interop.nnunet.fallback import RunAsItIs
from gpuload.transforms.arguments import as_tuple, is_number
from gpuload.transforms.compose import Compose, OneOf
from gpuload.transforms.nnunet import intensity, targets
from gpuload.transforms.nnunet.ranges import Range
from gpuload.transforms.nnunet.sampling import IMAGE, LABEL
from gpuload.transforms.nnunet.spatial import Mirrord, RotateScaleCrop


class _NoKernel(Exception):
    """The transform has an argument that gpuload's step lacks."""


def _need(transform: Any, **allowed: tuple[Any, ...]) -> None:
    for name, values in allowed.items():
        if getattr(transform, name) not in values:
            raise _NoKernel(f"gpuload has no kernel for {name}={getattr(transform, name)!r}")


def _range(transform: Any, name: str, above: float = -float("inf")) -> Range:
    """A number, a pair, or BGContrast's pair. Any other callable could draw anything."""
    given = getattr(transform, name)
    ends = as_tuple(given.contrast_range if type(given) is BGContrast else given)
    if not (len(ends) in (1, 2) and all(map(is_number, ends)) and above < ends[0] <= ends[-1]):
        raise _NoKernel(f"gpuload cannot draw {name}={given!r}")
    return Range(ends[0], ends[-1], 1 if type(given) is BGContrast and ends[0] < 1 else None)


def _by_channel(transform: Any, name: str, prob: float, above: float = -float("inf")) -> dict[str, Any]:
    _need(transform, synchronize_channels=(False,))
    drawn = _range(transform, name, above)
    return {"keys": IMAGE, "prob": prob, "range": drawn, "channel_prob": transform.p_per_channel}


def _noise(t: Any, prob: float) -> Any:
    _need(t, synchronize_channels=(True,), p_per_channel=(1,))
    low, high, median = _range(t, "noise_variance")  # a deviation, in spite of its name
    if low not in (0, high) or median is not None:
        raise _NoKernel(f"gpuload cannot draw noise_variance={t.noise_variance!r}")
    return intensity.Noised(IMAGE, prob, std=high, sample_std=low != high)


def _blur(t: Any, prob: float) -> Any:
    return intensity.ChannelBlurd(**_by_channel(t, "blur_sigma", prob, above=0), isotropic=t.synchronize_axes)


def _brightness(t: Any, prob: float) -> Any:
    return intensity.ChannelBrightnessd(**_by_channel(t, "multiplier_range", prob))


def _contrast(t: Any, prob: float) -> Any:
    return intensity.ChannelContrastd(**_by_channel(t, "contrast_range", prob), preserve_range=t.preserve_range)


def _low_resolution(t: Any, prob: float) -> Any:
    _need(t, synchronize_axes=(True,), allowed_channels=(None,))
    kept = () if t.ignore_axes is None else as_tuple(t.ignore_axes)
    return intensity.ChannelLowResolutiond(**_by_channel(t, "scale", prob, above=0), kept_axes=kept)


def _gamma(t: Any, prob: float) -> Any:
    _need(t, p_invert_image=(0, 1), p_retain_stats=(0, 1))
    options = {"invert_image": bool(t.p_invert_image), "retain_stats": bool(t.p_retain_stats)}
    return intensity.ChannelGammad(**_by_channel(t, "gamma", prob, above=0), **options)


def _remove_label(t: Any) -> Any:
    _need(t, segmentation_channels=(None,))
    return targets.ReplaceLabel(t.label_value, t.set_to)


def _previous_stage(t: Any) -> Any:
    _need(t, source_channel_idx=(1,), remove_channel_from_source=(True,))
    return targets.AppendPreviousStage(tuple(t.all_labels))


# These take the probability of the RandomTransform around them.
_WITH_A_COIN: dict[type, Callable[[Any, float], Any]] = {
    GaussianNoiseTransform: _noise,
    GaussianBlurTransform: _blur,
    MultiplicativeBrightnessTransform: _brightness,
    ContrastTransform: _contrast,
    SimulateLowResolutionTransform: _low_resolution,
    GammaTransform: _gamma,
}
_ALWAYS: dict[type, Callable[[Any], Any]] = {
    ComposeTransforms: lambda t: Compose(list(map(translated, t.transforms))),
    OneOfTransform: lambda t: OneOf(list(map(translated, t.list_of_transforms))),
    MirrorTransform: lambda t: Compose([Mirrord((IMAGE, LABEL), axis) for axis in t.allowed_axes]),
    MaskImageTransform: lambda t: targets.MaskOutside(t.apply_to_channels, t.channel_idx_in_seg, t.set_outside_to),
    RemoveLabelTransform: _remove_label,
    MoveSegAsOneHotToDataTransform: _previous_stage,
    ConvertSegmentationToRegionsTransform: lambda t: targets.LabelToRegions(
        [region.tolist() for region in t.regions], t.channel_in_seg
    ),
}


def translated(transform: Any) -> Any:
    """gpuload's step for `transform`, or one that runs it as it is."""
    is_random = type(transform) is RandomTransform
    inner, prob = (transform.transform, transform.apply_probability) if is_random else (transform, 1.0)
    try:
        if type(inner) in _WITH_A_COIN:
            return _WITH_A_COIN[type(inner)](inner, min(prob, 1.0))
        if type(inner) in _ALWAYS and prob >= 1:
            return _ALWAYS[type(inner)](inner)
    except _NoKernel as lack:
        return RunAsItIs(transform, str(lack))
    return RunAsItIs(transform, "gpuload has no kernel for it here")


def _cuts(t: Any, first_side: tuple[int, ...]) -> dict[str, Any]:
    """SamplePatch's arguments for a SpatialTransform. It works slice by slice if there is a `first_side`."""
    modes = ("bilinear", "nearest")
    _need(t, p_elastic_deform=(0,), random_crop=(False,), align_corners=(False,), seg_tiebreak=("nearest",))
    _need(t, mode_image=modes, mode_seg=modes, padding_mode_image=("zeros",), border_mode_seg=("zeros", "constant"))
    patch = (*first_side, *map(int, t.patch_size))
    shared: dict[str, Any] = {
        "rotation": _range(t, "rotation"),
        "rotation_prob": t.p_rotation,
        "axis_prob": t.p_rot_per_axis,
        "scaling": _range(t, "scaling"),
        "scaling_prob": t.p_scaling,
        "isotropic_prob": t.p_synchronize_scaling_across_axes,
        "by_slice": bool(first_side),
    }
    fill = t.padding_value_seg if t.border_mode_seg == "constant" else 0
    return {
        "image_cut": RotateScaleCrop(patch, **shared, blends=t.mode_image == "bilinear"),
        "label_cut": RotateScaleCrop(patch, **shared, blends=t.mode_seg == "bilinear", is_label=True, fill=fill),
    }


def _flattened(transform: Any) -> list[Any]:
    if type(transform) is ComposeTransforms:
        return [step for inner in transform.transforms for step in _flattened(inner)]
    return [] if transform is None else [transform]


def translated_recipe(transform: Any, box_size: tuple[int, ...]) -> tuple[dict[str, Any], list[Any]]:
    """The arguments with which SamplePatch does the work of a leading SpatialTransform, and the steps after that."""
    entries, cuts, steps = _flattened(transform), {}, []
    by_slice = list(map(type, entries[:3])) == [Convert3DTo2DTransform, SpatialTransform, Convert2DTo3DTransform]
    if by_slice or (entries and type(entries[0]) is SpatialTransform):
        spatial = entries[:3] if by_slice else entries[:1]
        entries = entries[len(spatial) :]
        try:
            cuts = _cuts(spatial[by_slice], box_size[:by_slice])
        except _NoKernel as lack:
            steps = [RunAsItIs(entry, str(lack)) for entry in spatial]
    # Deep supervision turns the label into a list, which only nnU-Net's own classes take.
    end = next((i for i, entry in enumerate(entries) if type(entry) is DownsampleSegForDSTransform), len(entries))
    steps += map(translated, entries[:end])
    if end == len(entries) - 1:
        return cuts, [*steps, targets.DeepSupervision(entries[-1].ds_scales)]
    return cuts, steps + [RunAsItIs(entry, "the label is a list from here on") for entry in entries[end:]]
