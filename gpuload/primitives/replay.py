"""Plans the launches of a direct call once, and runs them again for each input of the same layout.

Tracing costs more than a small image does. Random steps are planned for the seeds that their generator will give next.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpuload.primitives.history import Meta, Provenance, Repeated, Start
from gpuload.primitives.importing import Awaited, as_tensor, meta_of
from gpuload.primitives.items import Key, Known, Sample, column, detached, is_image, packed, unpacked
from gpuload.primitives.output import Output, Written, delivered
from gpuload.primitives.program import NeedsReadBack, Program
from gpuload.primitives.steps import Placed, keys_written, lower
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Rows, Scope, Setting

# Other users of the generator take seeds too, so even the first plan looks a little ahead.
_FEWEST_SEEDS, _MOST_SEEDS = 16, 256


@dataclass(frozen=True)
class _Passed:
    """Stands for a value that no step names, so that no plan can depend on it."""

    key: Key


class _Watched(Start):
    """Notices if a step looks at an image's geometry."""

    is_read = False

    def _affines(self) -> Array:
        self.is_read = True
        return super()._affines()

    def origin(self, row: int) -> Meta:
        self.is_read = True
        return super().origin(row)


def _geometry(meta: Meta | Provenance) -> Hashable:
    origin = meta.origin
    original = None if origin.original_affine is None else origin.original_affine.tobytes()
    return meta.affine.tobytes(), original, origin.original_shape


class _Plan:
    """A batch for each of `seeds`. Raises what the steps raise, and NeedsReadBack if they must see any values."""

    def __init__(self, sample: Sample, steps: Sequence[Placed], setting: Setting, seeds: list[int]) -> None:
        self._batches, self._name, self.runs = {seed: i for i, seed in enumerate(seeds)}, setting.describe(0), 0
        (form, values), named = unpacked(sample.item), keys_written(steps)
        starts: dict[Key, _Watched] = {}
        stand_ins: dict[Key, Any] = {}
        for key, value in values.items():
            if isinstance(value, np.ndarray | torch.Tensor) and is_image(value):
                starts[key] = _Watched([self._meta(sample, key)])
                stand_ins[key] = Awaited.like(key, value, setting.device.place, starts[key])
            elif named is None or key in named:
                raise NeedsReadBack
            else:
                stand_ins[key] = _Passed(key)

        numbers, zeros, keys = np.arange(len(seeds)), np.zeros(len(seeds), np.int64), np.array(seeds, np.uint64)
        program = Program(setting.device, len(seeds), immediate=False)
        scope = Scope(setting, program, Rows(numbers, numbers, zeros, zeros, keys, keys))
        columns: Any = ({k: column([v]).repeat(len(seeds)) for k, v in d.items()} for d in (stand_ins, sample.known))
        self._output = Output(lower(Trace(scope, form, *columns), steps))

        self._keys = {id(start): key for key, start in starts.items()}
        self._buffers = [(key, stand_ins[key].buffer) for key in starts if program.reads(stand_ins[key].buffer)]
        self._geometries = {key: _geometry(start.known[0]) for key, start in starts.items() if start.is_read}
        # Or the plan would keep all that led to its first input.
        self._output.known = {}
        for start in starts.values():
            start.known = ()

    def _meta(self, sample: Sample, key: Key) -> Meta | Provenance:
        if key in sample.known:
            return sample.known[key].meta
        value = unpacked(sample.item)[1][key]
        return meta_of(value, value.shape[1:], self._name)

    def fits(self, sample: Sample) -> bool:
        geometries = self._geometries.items()
        return sample.seed in self._batches and all(_geometry(self._meta(sample, k)) == seen for k, seen in geometries)

    def run(self, sample: Sample) -> list[Sample]:
        self.runs += 1
        output, values, batch = self._output, unpacked(sample.item)[1], self._batches[sample.seed]
        device = output.program.device
        given = {buffer: as_tensor(values[key], device.place) for key, buffer in self._buffers}
        device.record_stream(given.values())
        tensors, (first, end) = output.program.run(batch, given), output.starts[batch : batch + 2]
        images = {key: image.rows(tensors[image.buffer], batch, first, end) for key, image in output.images.items()}
        results = []
        for row in range(first, end):
            item, known = {}, {}
            for key, value in output.values.items():
                if isinstance(value, Written):
                    start, moves = value.history.moves(row)
                    history = Repeated(self._meta(sample, self._keys[id(start)]), moves)
                    item[key] = delivered(images[key][row - first], value.traits)
                    known[key] = Known(Provenance(history, 0), value.traits)
                elif isinstance(passed := value[row], Awaited | _Passed):
                    item[key] = detached(values[passed.key])
                    if passed.key in sample.known:
                        known[key] = sample.known[passed.key]
                else:
                    item[key] = detached(passed)
            results.append(Sample(packed(output.form, item), 0, 0, sample.seed, sample.seed, known, output.is_cropped))
        return results


def layout_of(sample: Sample) -> Hashable:
    """All that a plan may assume of its input, apart from geometry."""
    form, values = unpacked(sample.item)
    layout: list[Hashable] = [form, *values, *((key, known.traits) for key, known in sample.known.items())]
    for value in values.values():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            layout.append((value.shape, value.stride(), value.dtype, value.device))
        else:
            is_array = isinstance(value, np.ndarray)
            layout.append(is_array and (value.shape, value.strides, value.dtype, value.flags.aligned))
    return tuple(layout)


class Replayer:
    """Runs `steps`, which must all lower and never change, on samples of one layout."""

    def __init__(self, steps: Sequence[Placed], setting: Setting) -> None:
        self._steps, self._setting = steps, setting
        self._plan: _Plan | None = None
        self._can_plan = True

    def run(self, sample: Sample, coming_seeds: Callable[[int], list[int]]) -> list[Sample] | None:
        """None if it takes an ordinary trace."""
        plan = self._plan
        if plan is not None and plan.fits(sample):
            return plan.run(sample)
        if not self._can_plan:
            return None
        count = _FEWEST_SEEDS if plan is None or plan.runs < 2 else _MOST_SEEDS
        try:
            plan = _Plan(sample, self._steps, self._setting, [sample.seed, *coming_seeds(count)])
        except Exception:  # if the fault is this call's own, the trace meets it again
            self._can_plan = False
            return None
        results = plan.run(sample)
        self._plan = plan  # other threads get it only once its tables are on the device
        return results
