"""gpuload's records as MONAI's `applied_operations`, in the form that the `inverse` of each transform reads."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import monai.transforms as M
import numpy as np
import torch

from gpuload.core.dtypes import as_dtype, dtype_name
from gpuload.interop.origins import originals_of
from gpuload.primitives.history import IDENTITY, Meta, Record
from gpuload.primitives.items import Key
from gpuload.primitives.program import Position
from gpuload.primitives.steps import Placed
from gpuload.primitives.structs import Array
from gpuload.transforms.base import DictForm
from gpuload.transforms.bodies import Written
from gpuload.transforms.compose import Compose, OneOf, place
from gpuload.transforms.fusing.step import Fused
from gpuload.transforms.own import unmarked

Operation = dict[str, Any]

LAMBDAS = (M.Lambda, M.Lambdad, M.RandLambda, M.RandLambdad)

# A record with this detail holds all that a MetaTensor knew at that point, and replaces those before it.
TAKEN_OVER = "applied_operations"


class Effect(NamedTuple):
    """What one step did to one image. `step` has that key's arguments, and `affine` is the one before it."""

    record: Record
    step: Any
    affine: Array

    @property
    def before(self) -> Array:
        return np.array(self.record.input_shape)

    @property
    def after(self) -> Array:
        return np.array(self.record.output_shape)

    @property
    def matrix(self) -> Array:
        """The voxel map on the image's own axes."""
        own = [*range(len(self.before)), 3]
        return np.asarray(self.record.voxel_map[np.ix_(own, own)])

    def by(self, owner: Any, size: Array | None = None, **extra: Any) -> Operation:
        return {
            "class": type(owner).__name__,
            "id": id(owner),
            "tracing": True,
            "do_transforms": self.record.applied,
            "orig_size": tuple((self.before if size is None else size).tolist()),
            "lazy": False,
            "extra_info": extra,
        }

    def around(self, owner: Any, inner: Callable[[], Operation]) -> Operation:
        """A random transform holds the operation that it drew, if it drew one."""
        return self.by(owner, **inner() if self.record.applied else {})

    def settings(self, *names: str) -> dict[str, Any]:
        values = {name: getattr(self.step, name) for name in names}
        if "dtype" in values:
            values["dtype"] = dtype_name(as_dtype(values["dtype"] or torch.float32))
        return {name: "none" if value is None else value for name, value in values.items()}


def _margins(effect: Effect) -> Array:
    """(axes, 2): the voxels cut from each end, negative where they were added."""
    start = effect.matrix[:-1, -1].round().astype(int)
    return np.stack([start, effect.before - start - effect.after], axis=1)


def _cropped(owner: Any, effect: Effect, margins: Array, **extra: Any) -> Operation:
    return effect.by(owner, cropped=np.maximum(margins, 0).ravel().tolist(), **extra)


def _padded(owner: Any, effect: Effect, margins: Array) -> Operation:
    size = effect.before - np.maximum(margins, 0).sum(axis=1)
    return effect.by(owner, size, padded=[(0, 0), *map(tuple, np.maximum(-margins, 0).tolist())])


def _crop(owner: Any, effect: Effect) -> Operation:
    return _cropped(owner, effect, _margins(effect))


def _pad(owner: Any, effect: Effect) -> Operation:
    return _padded(owner, effect, _margins(effect))


def _foreground(owner: Any, effect: Effect) -> Operation:
    return _cropped(owner, effect, _margins(effect), pad_info=_padded(owner.padder, effect, _margins(effect)))


def _pad_or_crop(owner: Any, effect: Effect, margins: Array | None = None) -> Operation:
    margins = _margins(effect) if margins is None else margins
    cropper, padder = getattr(owner, "cropper", None), getattr(owner, "padder", None)
    return effect.by(owner, crop_info=_cropped(cropper, effect, margins), pad_info=_padded(padder, effect, margins))


def _resample(owner: Any, effect: Effect) -> Operation:
    settings = effect.settings("dtype", "mode", "padding_mode", "align_corners")
    return effect.by(owner, src_affine=torch.tensor(effect.affine, device="cpu"), **settings)


def _resize(owner: Any, effect: Effect) -> Operation:
    return effect.by(owner, new_dim=0, **effect.settings("dtype", "mode", "align_corners"))


def _zoom(owner: Any, effect: Effect) -> Operation:
    ends = 1 if effect.step.align_corners else 0
    zoomed = ((effect.before - ends) / effect.matrix.diagonal()[:-1]).round().astype(int) + ends
    excess = zoomed - effect.after
    start = np.where(excess > 0, zoomed // 2 - effect.after // 2, -(-excess // 2))
    fitted = _pad_or_crop(None, effect, np.stack([start, excess - start], axis=1))
    settings = effect.settings("dtype", "mode", "align_corners")
    return effect.by(owner, do_padcrop=bool(excess.any()), padcrop=fitted, **settings)


def _rotate(owner: Any, effect: Effect) -> Operation:
    return effect.by(owner, rot_mat=effect.matrix, **effect.settings("dtype", "mode", "padding_mode", "align_corners"))


def _affine(owner: Any, effect: Effect) -> Operation:
    centred = effect.matrix
    centred[:-1, -1] += centred[:-1, :-1] @ (effect.after - 1) / 2 - (effect.before - 1) / 2
    more = ("align_corners",) if hasattr(effect.step, "align_corners") else ()
    settings = effect.settings("mode", "padding_mode", *more)
    return effect.by(owner, affine=torch.tensor(centred, device="cpu"), do_resampling=effect.record.applied, **settings)


def _flip(owner: Any, effect: Effect) -> Operation:
    return effect.by(owner, axes=np.flatnonzero(effect.matrix.diagonal() < 0).tolist())


def _turn(owner: Any, effect: Effect) -> Operation:
    return effect.by(owner, axes=list(effect.step.spatial_axes), k=effect.record.details["k"] % 4)


def _normalize(owner: Any, effect: Effect) -> Operation | None:
    details, step = effect.record.details, effect.step
    if "divisor" not in details:  # statistics after a random step stay on the device
        return None
    less, by = (np.ravel(details[name]).tolist() for name in ("subtrahend", "divisor"))
    if not step.channel_wise and max(len(less), len(by)) > 1:
        less, by = ([torch.tensor(values).view(-1, *[1] * len(effect.before))] for values in (less, by))
    zeroed = [torch.empty(0, dtype=torch.long)] * len(less)
    return effect.by(owner, sub=less, div=by, channel_wise=step.channel_wise, nonzero=step.nonzero, zeroed_idx=zeroed)


Builder = Callable[[Any, Effect], Any]


def _by_part(name: str, build: Builder) -> Builder:
    return lambda owner, effect: build(getattr(owner, name), effect)


def _drawn(build: Builder) -> Builder:
    return lambda owner, effect: effect.around(owner, lambda: build(owner, effect))


def _builders() -> dict[type, Builder]:
    """For each array form: its builder, and the attribute under which its dict form holds it."""
    by_array_form: dict[type, tuple[Builder, str]] = {
        M.Affine: (_affine, "affine"),
        M.CropForeground: (_foreground, "cropper"),
        M.Flip: (_flip, "flipper"),
        M.NormalizeIntensity: (_normalize, "normalizer"),
        M.Orientation: (lambda owner, e: e.by(owner, original_affine=e.affine.copy()), "ornt_transform"),
        M.ResampleToMatch: (_resample, "resampler"),
        M.Resize: (_resize, "resizer"),
        M.ResizeWithPadOrCrop: (_pad_or_crop, "padder"),
        M.Rotate: (_rotate, "rotator"),
        M.Rotate90: (_turn, "rotator"),
        M.Spacing: (_by_part("sp_resample", _resample), "spacing_transform"),
        M.Zoom: (_zoom, "zoomer"),
        **dict.fromkeys((M.BorderPad, M.DivisiblePad, M.SpatialPad), (_pad, "padder")),
        **dict.fromkeys((M.CenterSpatialCrop, M.RandSpatialCrop, M.SpatialCrop), (_crop, "cropper")),
        **dict.fromkeys((M.RandCropByLabelClasses, M.RandCropByPosNegLabel), (_crop, "cropper")),
        **dict.fromkeys((M.RandSpatialCropSamples, M.RandWeightedCrop), (_crop, "cropper")),
    }
    random_forms: dict[type, tuple[Builder, str]] = {
        M.RandAffine: (_affine, "rand_affine"),
        M.RandAxisFlip: (_drawn(_by_part("flipper", _flip)), "flipper"),
        M.RandRotate: (_drawn(_rotate), "rand_rotate"),
        M.RandZoom: (_drawn(_zoom), "rand_zoom"),
    }
    builders: dict[type, Builder] = {}
    for kind, (build, part) in (by_array_form | random_forms).items():
        in_dict = _by_part(part, build)
        builders[kind] = build
        builders[getattr(M, f"{kind.__name__}d")] = _drawn(in_dict) if kind in random_forms else in_dict
    return builders | {
        **dict.fromkeys((M.RandFlip, M.RandFlipd), _drawn(_by_part("flipper", _flip))),
        **dict.fromkeys((M.RandRotate90, M.RandRotate90d), _drawn(_turn)),
        M.ToTensord: lambda owner, effect: effect.by(owner),
        M.Transposed: lambda owner, effect: effect.by(owner, indices=effect.step.indices),
    }


_BUILDERS = _builders()


def fused_keys(step: Any) -> Mapping[Key, Written] | None:
    """What a step writes that calls the user's function, if a kernel runs in its place."""
    return getattr(step.original if isinstance(step, Fused) else step, "fused", None)


def _called(theirs: Any, effect: Effect) -> Operation:
    """What a Lambda notes on its result. The dict forms hold the Lambda that does the work."""
    inner = effect.by(getattr(theirs, "_lambd", theirs)) | {"do_transforms": True}
    if not isinstance(theirs, M.RandomizableTransform):
        return inner
    held = {"lambda_info": inner} if isinstance(theirs, M.RandLambdad) else inner
    return effect.around(theirs, lambda: held)


def _earlier_key(step: Any, key: Key) -> Any:
    """The key that held the image before `step`."""
    if (written := (fused_keys(step) or {}).get(key)) is not None:
        return written.source
    copied: Any = next(iter(originals_of(step).values()), None)
    if type(copied) is M.CopyItemsd and key in copied.names:
        return copied.keys[copied.names.index(key) % len(copied.keys)]
    if type(copied) is M.SplitDimd and key not in copied.keys:
        return next((whole for whole in copied.keys if str(key).startswith(f"{whole}_")), key)
    return copied.keys[0] if type(copied) is M.ConcatItemsd and key == copied.name else key


def with_keys(steps: Sequence[Placed], key: Key) -> list[tuple[Placed, Key]]:
    """Each step, and the key under which it left the image that ends up at `key`."""
    found = []
    for placed in reversed(steps):
        found.append((placed, key))
        key = _earlier_key(placed.step, key)
    return found[::-1]


def last_taken_over(meta: Meta) -> Record | None:
    return next((record for record in reversed(meta.records) if TAKEN_OVER in record.details), None)


class _Replay:
    """Walks one image's records beside the recipe, since MONAI also wants an entry from steps that changed nothing."""

    def __init__(self, meta: Meta) -> None:
        self._records = meta.records
        self._shape, self._affine = meta.original_shape, meta.original_affine

    def _effect(self, position: Position, step: Any) -> Effect:
        shape, affine = self._shape, IDENTITY if self._affine is None else self._affine
        for record in self._records:
            if record.position == position:
                return Effect(record, step, affine)
            if record.position < position:
                shape, affine = record.output_shape, affine @ record.voxel_map
        return Effect(Record(position, step.is_cacheable, shape, shape, IDENTITY, {}), step, affine)

    def operations(self, steps: Sequence[Placed], key: Key) -> list[Operation]:
        found: list[Operation] = []
        for (position, step, _), held_as in with_keys(steps, key):
            originals = originals_of(step)
            if isinstance(step, Compose) and originals:
                found += self._of_branches(step, position, held_as)
            elif (written := (fused_keys(step) or {}).get(held_as)) is not None:
                theirs = unmarked((step.original if isinstance(step, Fused) else step).function)  # type: ignore[attr-defined]
                if type(theirs) in LAMBDAS and written.is_returned:
                    found.append(_called(theirs, self._effect(position, step)))
            elif (build := _BUILDERS.get(type(originals.get(held_as)))) is not None:
                own = step.steps[held_as] if isinstance(step, DictForm) else step
                found += filter(None, [build(originals[held_as], self._effect(position, own))])
        return found

    def _of_branches(self, step: Any, position: Position, key: Key) -> list[Operation]:
        """A branch that left no record changed no grid, so the inverse need not know that it ran."""
        depth, original = len(position), originals_of(step)[None]
        inside = (r.position for r in self._records if r.applied and r.position[:depth] == position)
        taken = list(dict.fromkeys(at[depth : depth + 2] for at in inside))
        if isinstance(step, OneOf) and not taken:
            idle = (i for i, entry in enumerate(original.transforms) if _may_do_nothing(entry))
            taken = [(0, next(idle, 0))]
        branches = [place(step.transforms[index], (*position, turn, index), False) for turn, index in taken]
        order = [index for _, index in taken]
        extra = {"index": order[0]} if isinstance(step, OneOf) else {"applied_order": order}
        own = self._effect(position, step).by(original, **extra) | {"do_transforms": True}
        return [*(operation for branch in branches for operation in self.operations(branch, key)), own]


def _may_do_nothing(transform: Any) -> bool:
    if isinstance(transform, M.Compose):
        return all(map(_may_do_nothing, transform.transforms))
    return not isinstance(transform, M.InvertibleTransform) or isinstance(transform, M.RandomizableTransform)


def applied_operations(steps: Sequence[Placed], key: Key, meta: Meta) -> list[Operation]:
    taken = last_taken_over(meta)
    if taken is None:
        return _Replay(meta).operations(steps, key)
    later = [placed for placed in steps if placed.position > taken.position]
    return [*copy.deepcopy(taken.details[TAKEN_OVER]), *_Replay(meta).operations(later, key)]
