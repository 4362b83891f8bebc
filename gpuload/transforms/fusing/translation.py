"""What a step's functions do to one kind of sample, as formulas."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.primitives.formulas import Compiler, Formula, TooLarge, Voxel
from gpuload.primitives.items import Key
from gpuload.primitives.volume import Layout
from gpuload.transforms.bodies import Call
from gpuload.transforms.fusing import symbolic
from gpuload.transforms.fusing.dynamo import Example, Match
from gpuload.transforms.fusing.graph import Interpreter
from gpuload.transforms.fusing.symbolic import MOST_CHANNELS, Symbolic
from gpuload.transforms.fusing.terms import Refused

PLAIN = (type(None), bool, int, float, str)
# Among the axes of a result, the one that is not spatial and may be longer than 1.
CHANNELS = -1


class ImageSketch(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    is_array: bool


@dataclass(frozen=True)
class Plain:
    """A number, a text or None. The type is part of it, because 1, 1.0 and True compare equal."""

    kind: type
    value: Any


# All that Dynamo's guards can see of a sample, key by key. None is a value that the functions must not look at.
Sketch = tuple[tuple[Key, ImageSketch | Plain | None], ...]


@dataclass(frozen=True)
class Passed:
    """The value that was at `key`, as it is."""

    key: Key


@dataclass(frozen=True)
class Computed:
    """Each of `axes` is a spatial axis of the formula's grid, CHANNELS, or None for one of length 1."""

    formula: Formula
    axes: tuple[int | None, ...]


class Translation(NamedTuple):
    """The sample that comes out, key by key, and the summaries to take first. It holds no numbers."""

    values: tuple[tuple[Key, Passed | Plain | Computed], ...]
    summaries: tuple[tuple[Formula, int], ...]

    def reads(self) -> Counter[Key]:
        """How often the voxels of each key will be read, at most."""
        formulas = [value.formula for _, value in self.values if isinstance(value, Computed)]
        passed = Counter(value.key for _, value in self.values if isinstance(value, Passed))
        return sum((formula.reads() for formula in [*formulas, *(summed for summed, _ in self.summaries)]), passed)


def _unread(place: int) -> str:
    """Dynamo guards a text only if the function looks at it, so one stands in for a value that it must not look at."""
    return f"\0unread {place}"


def example_for(calls: tuple[Call, ...], sketch: Sketch) -> Example:
    listed: list[Any] = []
    for place, (_, value) in enumerate(sketch):
        if isinstance(value, ImageSketch):
            with torch.inference_mode(False):
                listed.append(torch.empty(value.shape, dtype=value.dtype, device="cpu"))
            if value.layout != "none":
                torch._dynamo.mark_static(listed[-1], 0 if value.layout == "first" else len(value.shape) - 1)
        else:
            listed.append(_unread(place) if value is None else value.value)
    are_arrays = tuple(isinstance(value, ImageSketch) and value.is_array for _, value in sketch)
    return Example(calls, tuple(key for key, _ in sketch), tuple(listed), are_arrays)


def other_inputs(match: Match, example: Example) -> list[object]:
    """The graph's inputs but for the images: sizes, and the numbers and tensors that the functions found."""
    images = [given for given in example.listed if isinstance(given, torch.Tensor)]
    others = (value for value in match.inputs if not any(value is image for image in images))
    return [_outer(value).numpy().tobytes() if isinstance(value, torch.Tensor) else value for value in others]


def _outer(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.requires_grad or tensor.numel() > MOST_CHANNELS:
        raise Refused(
            f"uses a tensor from outside that is not a plain one of at most {MOST_CHANNELS} numbers on the CPU"
        )
    # Even workers that persist see a change in such a tensor.
    if tensor.is_shared():  # type: ignore[no-untyped-call]
        raise Refused("uses a tensor in shared memory")
    return tensor


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def _computed(key: Key, value: Any, compiler: Compiler) -> Computed:
    if not isinstance(value, Symbolic) or value.grid is None or value.selected_by is not None:
        raise Refused(f"gives {'a result' if key is None else repr(key)} that is no image")
    others = [dim for dim, axis in enumerate(value.axes) if axis is None and value.shape[dim] > 1]
    spanned = math.prod(value.grid.lengths[axis] for axis in value.axes if axis is not None)
    if len(others) > 1 or spanned != math.prod(value.grid.lengths):
        raise Refused("gives an image with more than one axis of channels")
    held = value.along(others[0]) if others else value.terms
    axes = tuple(CHANNELS if dim in others else axis for dim, axis in enumerate(value.axes))
    return Computed(compiler.formula(list(held.flat), value.grid.key), axes)


def _is_unchanged(value: Any, image: Symbolic | None) -> bool:
    if not isinstance(value, Symbolic) or image is None or (value.shape, value.axes) != (image.shape, image.axes):
        return False
    return all(isinstance(a, Voxel) and a is b for a, b in np.broadcast(value.terms, image.terms))


def translated(match: Match, example: Example, sketch: Sketch) -> tuple[Translation, list[float]]:
    """The translation for samples like `sketch`, and its numbers."""
    try:
        return _translated(match, example, sketch)
    except Refused:
        raise
    except TooLarge as limit:
        raise Refused(f"is too large for one kernel: {limit}") from None
    except Exception as error:  # such as an operator with arguments that its counterpart here does not take
        raise Refused(f"uses an operation in a way that has no translation ({error})") from None


def _translated(match: Match, example: Example, sketch: Sketch) -> tuple[Translation, list[float]]:
    before = dict(sketch)
    images = {
        key: symbolic.image(key, value.shape, value.dtype, value.layout)
        for key, value in sketch
        if isinstance(value, ImageSketch)
    }
    at = {
        _address(value): images[key] for key, value in zip(example.keys, example.listed, strict=True) if key in images
    }
    addresses = [_address(value) if isinstance(value, torch.Tensor) else None for value in match.inputs]
    pairs = zip(addresses, match.inputs, strict=True)
    interpreter = Interpreter(match.reading.module, [v if a is None else at.get(a) or _outer(v) for a, v in pairs])
    at |= zip(map(_address, match.reading.results), interpreter.results(), strict=True)
    at |= {address: now for address, now in zip(addresses, interpreter.inputs, strict=True) if address in at}
    if type(match.returned) is not dict:
        raise Refused(f"returns a {type(match.returned).__name__} for a dict")
    unread, compiler = {_unread(place): key for place, key in enumerate(example.keys)}, Compiler()

    def result(key: Key, value: Any) -> Passed | Plain | Computed:
        if isinstance(value, np.ndarray | torch.Tensor):
            found = at.get(_address(value))
            return Passed(key) if _is_unchanged(found, images.get(key)) else _computed(key, found, compiler)
        if type(value) not in PLAIN:
            raise Refused(f"gives a {type(value).__name__}")
        if value in unread:
            return Passed(unread[value])
        return Passed(key) if before.get(key) == Plain(type(value), value) else Plain(type(value), value)

    values = tuple((key, result(key, value)) for key, value in match.returned.items())
    return Translation(values, tuple(compiler.summaries)), compiler.numbers


def described(match: Match, example: Example) -> Sequence[Any]:
    """The graph's operations and the numbers in them, alike in every process."""
    module = match.reading.module
    places = {node: place for place, node in enumerate(module.graph.nodes)}
    operations = [
        getattr(module, node.target).tolist()
        if node.op == "get_attr"
        else (getattr(node.target, "__name__", ""), str(torch.fx.node.map_arg((node.args, node.kwargs), places.get)))
        for node in module.graph.nodes
    ]
    return operations, [value for value in other_inputs(match, example) if isinstance(value, bytes)]
