"""Compares a translation with the step itself, on one sample.

What kind of thing a function returns (a tensor or an array, with whose geometry, its channels where) is up to torch,
NumPy and MONAI. None of that is imitated: the same run of the step shows it.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations, starmap
from typing import Any

import numpy as np
import torch

from gpuload.primitives.history import as_meta
from gpuload.primitives.items import Key, Known, Sample, detached, is_image, unpacked
from gpuload.primitives.output import samples_of
from gpuload.primitives.steps import Placed, Step, trace_samples
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Setting
from gpuload.transforms.bodies import Body
from gpuload.transforms.fusing.given import AsVolumes
from gpuload.transforms.fusing.outcome import Look, Outcome, apply
from gpuload.transforms.fusing.terms import Refused
from gpuload.transforms.fusing.translation import CHANNELS, Computed, Passed, Translation

# Each image's affine is shifted by a multiple of this, too small to matter, to see whose geometry a result has.
_MARK = 1e-6
# Of the largest value: what a kernel and torch may differ by.
_ROUNDING = 2e-5


def _marked(sample: Sample) -> Sample:
    def marked(known: Known, place: int) -> Known:
        meta = as_meta(known.meta)
        affine = meta.affine.copy()
        affine[0, 3] += _MARK * place
        return known._replace(meta=meta._replace(affine=affine))

    return sample._replace(known={key: marked(known, i) for i, (key, known) in enumerate(sample.known.items(), 1)})


class _Applied(Step):
    def __init__(self, outcome: Outcome, numbers: list[float], given: list[Key]) -> None:
        self._arguments = outcome, np.array(numbers, float)[:, None], given

    def lower(self, trace: Trace) -> None:
        AsVolumes().lower(trace)
        apply(trace, *self._arguments)


def _are_alike(ours: object, theirs: object) -> bool:
    a, b = (torch.as_tensor(np.array(v) if isinstance(v, np.ndarray) else v).cpu() for v in (ours, theirs))
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not a.is_floating_point():
        return a.dtype == b.dtype and torch.equal(a, b)
    allowed = max(_ROUNDING, torch.finfo(a.dtype).eps) * float(b.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.isclose(a, b, 0, allowed, equal_nan=True).all())


def _share_memory(first: Any, second: Any) -> bool:
    def span(image: Any) -> tuple[int, int]:
        if isinstance(image, np.ndarray):
            return np.lib.array_utils.byte_bounds(image)
        storage = image.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    (start, end), (other_start, other_end) = span(first), span(second)
    return start < other_end and other_start < end


def _looks(translation: Translation, body: Body, sample: Sample, result: Sample) -> Mapping[Key, Look]:
    """An image that passes through a function which gets the whole dict, and comes out the same, needs none."""
    looks, is_keyed = {}, not (body.calls[0].on_item and unpacked(sample.item)[0] is dict)
    for key, value in translation.values:
        if key not in result.known or not (isinstance(value, Computed) or key in sample.known):
            continue
        traits, meta = result.known[key].traits._replace(may_have_nan=False), as_meta(result.known[key].meta)
        alike = [k for k, known in sample.known.items() if np.allclose(known.meta.affine, meta.affine, 0, _MARK / 4)]
        if not alike and not meta.records:
            raise Refused("makes a new image from images that do not lie alike")
        source = alike[0] if alike else value.formula.grid if isinstance(value, Computed) else key
        was = sample.known[source].traits
        is_plain = not alike and not traits.tracked  # what is no MetaTensor has no geometry to lose
        is_same = (traits.deliver, traits.layout) == (was.deliver, was.layout) and (alike == [key] or is_plain)
        if is_keyed or isinstance(value, Computed) or not is_same:
            looks[key] = Look(traits, source, bool(alike), meta)
    return looks


def checked(
    given: list[Key],
    body: Body,
    sample: Sample,
    placed: Placed,
    setting: Setting,
    translation: Translation,
    numbers: list[float],
) -> Outcome:
    """Runs the step itself on `sample`, whose images must all be known, and refuses a translation that differs."""
    sample = _marked(sample)
    try:
        [result] = body.surely.run([sample._replace(item=detached(sample.item))], placed, setting)
    except Exception as error:
        raise Refused(f"raises {type(error).__name__}") from None
    images = [value for value in unpacked(result.item)[1].values() if is_image(value)]
    shares_memory = any(starmap(_share_memory, combinations(images, 2)))
    [result] = samples_of(trace_samples([result], [placed._replace(step=AsVolumes())], setting))
    looks = _looks(translation, body, sample, result)
    if any(isinstance(value, Computed) and key not in looks for key, value in translation.values):
        raise Refused("gives a result that is no image")
    outcome = Outcome(translation, tuple(looks.items()), shares_memory)
    if body.prob not in (None, 1):
        _require_maskable(outcome, sample, given)
    applied = placed._replace(step=_Applied(outcome, numbers, given))
    ours = unpacked(samples_of(trace_samples([sample], [applied], setting))[0].item)[1]
    theirs = unpacked(result.item)[1]
    if list(ours) != list(theirs) or not all(_are_alike(ours[key], theirs[key]) for key in result.known):
        raise Refused("gave other values than its translation, on the sample that was compared")
    return outcome


def _require_maskable(outcome: Outcome, sample: Sample, given: list[Key]) -> None:
    """Rows that drew the step and rows that did not share one volume, so it must change nothing but values."""
    values, looks = dict(outcome.translation.values), dict(outcome.looks)
    fits = list(values) == given and all(key in looks or value == Passed(key) for key, value in values.items())
    for key, look in looks.items() if fits else ():
        value, known = values[key], sample.known[key]
        had_geometry = known.traits.tracked and known.meta.origin.original_affine is not None
        fits &= look.traits[:4] == known.traits[:4] and look.source == key and (look.keeps_geometry or not had_geometry)
        if isinstance(value, Computed):
            spatial = [axis for axis in value.axes if axis is not None and axis != CHANNELS]
            fits &= value.formula.grid == key and spatial == sorted(spatial)
    if not fits:
        raise Refused("changes the keys, shape, type or geometry of only the samples that draw it")
