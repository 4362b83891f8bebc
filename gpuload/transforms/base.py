"""What all transforms share. Each is written once, in array form; `DictForm` applies that to keys."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, Literal, Self, dataclass_transform

import numpy as np
import torch

from gpuload.core.dtypes import as_dtype
from gpuload.primitives import pointwise
from gpuload.primitives.items import Key, unpacked
from gpuload.primitives.steps import Placed, Step
from gpuload.primitives.tags import tagged
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, for_planning, is_number, require
from gpuload.transforms.direct import call, torch_seed
from gpuload.transforms.targets import AlignedIndex, aligned, axes_of, is_label, is_number_or_vector

Keys = Sequence[Key] | Key
DType = Any  # torch's or NumPy's, or a name

# These arguments name an image that guides a spatial transform.
_GUIDES = ("label_key", "image_key", "source_key", "w_key")


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 1:
        return f"<array {tuple(value.shape)}>"
    return str(getattr(value, "__name__", None) or repr(value))


class Transform(Step):
    """Called on its own, a transform runs on its input's device and returns tensors."""

    # Part of the disk cache's key. Raise it when a change alters what a cacheable transform gives.
    version: ClassVar[int] = 1

    _generator: torch.Generator | None = None
    # The steps of another library that this one stands for, by key. It then does just what they do.
    originals: Mapping[Key, Any] = {}

    @property
    def arguments(self) -> dict[str, Any]:
        """All that it was built with, by name."""
        raise NotImplementedError

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        given = {name: _shown(value) for name, value in self.arguments.items()}
        shown = (f"{k}={text}" for k, text in given.items() if k not in defaults or text != _shown(defaults[k].default))
        return f"{self.name}({', '.join(shown)})"

    @property
    def is_lazy(self) -> bool:
        return bool(self.arguments.get("lazy"))

    def placed(self, position: tuple[int, ...] = (0,), lazy: bool | None = None) -> list[Placed]:
        """The steps that it stands for. With `lazy` None, each follows its own argument."""
        return [Placed(position, self, self.is_lazy if lazy is None else lazy)]

    def steps_for(self, items: Sequence[Any]) -> list[Placed]:
        """Those that a direct call runs."""
        return self.placed()

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        """Draws from a generator of its own from now on, and no longer from torch's."""
        if seed is None and state is not None:
            seed = int(state.randint(2**32))
        generator = torch.Generator()
        generator.seed() if seed is None else generator.manual_seed(seed)
        object.__setattr__(self, "_generator", generator)
        return self

    def next_seed(self) -> int:
        return torch_seed(self._generator)

    def __call__(self, data: Any, /) -> Any:
        items = data if isinstance(data, list) else [data]
        results = call(self.steps_for(items), items, self._generator)
        if isinstance(data, list) or any(sample.is_crop for sample in results):
            return [tagged(sample) for sample in results]
        return tagged(results[0])


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class ArrayTransform(Transform):
    """A frozen dataclass of MONAI's arguments, with `check` for them and `apply` for one image."""

    # A "spatial" transform moves voxels, and labels with them. An "intensity" one leaves the labels of a tuple alone.
    role: ClassVar[Literal["spatial", "intensity"] | None] = None
    # The arguments that a call takes by position, after the image.
    call_order: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        # A user's subclass that brings no arguments, or its own constructor, stays an ordinary class.
        if cls.__module__.startswith("gpuload.") or (inspect.get_annotations(cls) and "__init__" not in vars(cls)):
            dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        vars(self).update({name: for_planning(value) for name, value in vars(self).items()})
        if (dtype := getattr(self, "dtype", None)) is not None:
            as_dtype(dtype)
        chance = getattr(self, "prob", 1)
        require(is_number(chance) and 0 <= chance <= 1, f"prob must be between 0 and 1, got {chance!r}")
        self.check()

    def check(self) -> None:
        """Raises ValueError for an argument that would not work."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    @property
    def is_lazy(self) -> bool:
        return bool(getattr(self, "lazy", False))

    def __call__(self, img: Any, /, *arguments: Any, **overrides: Any) -> Any:
        if not arguments and not overrides:
            return Transform.__call__(self, img)
        require(len(arguments) <= len(self.call_order), f"pass the further arguments of {self.name} by name")
        given = dict(zip(self.call_order, arguments, strict=False)) | overrides
        changes = {name: value for name, value in given.items() if value is not None}
        step = dataclasses.replace(self, **changes) if changes else self  # type: ignore[type-var]
        object.__setattr__(step, "_generator", self._generator)
        return Transform.__call__(step, img)

    @property
    def needs_channel_axis(self) -> bool:
        """False if it treats every voxel alike, so that it can run before EnsureChannelFirst.

        Where it has a `channel_wise` argument, that decides.
        """
        return getattr(self, "channel_wise", True)

    def output_dtype(self, volume: Volume) -> torch.dtype:
        """Its `dtype` argument, where None keeps the image's."""
        dtype = getattr(self, "dtype", None)
        return volume.dtype if dtype is None else as_dtype(dtype)

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        """What its dict form adds, removes or consults beside `key`. The disk cache ignores any other plain value."""
        return ()

    def paths_in(self, values: Mapping[Key, Any], key: Key) -> list[Any]:
        return []

    def key_preparation(self) -> Callable[[Any, Key], Any] | None:
        """Work on the CPU for a value and its key."""
        return None

    def lower(self, trace: Trace) -> None:
        if trace.form is dict:
            raise trace.error(f"the sample is a dict, which needs {self.name}d(keys=...) in place of {self.name}")
        keys = trace.image_keys()
        if len(keys) > 1 and not self.originals:
            return self._lower_tuple(trace, keys)
        self.lower_keys(trace, dict.fromkeys(keys, self))

    def _lower_tuple(self, trace: Trace, keys: list[Key]) -> None:
        """A label is never blended, keeps its type, and is left out of changes to the intensity."""
        if not all(axes_of(trace, key) for key in keys):  # They are yet to be loaded.
            return self.lower_keys(trace, dict.fromkeys(keys, self))
        image = trace.raw(keys[0])
        labels = {key: trace.raw(key).dtype for key in keys[1:] if is_label(trace.raw(key), image)}
        if self.role == "intensity":
            keys = [key for key in keys if key not in labels and axes_of(trace, key) >= axes_of(trace, keys[0])]
        steps = {key: self._for_labels() if key in labels and self.role == "spatial" else self for key in keys}
        with aligned(trace, keys, self) if self.role == "spatial" else nullcontext():
            self.lower_keys(trace, steps)
        for key, dtype in labels.items():
            if key in steps and isinstance(label := trace.values[key], Volume) and label.dtype != dtype:
                trace[key] = pointwise.cast(label, dtype)

    def _for_labels(self) -> Self:
        """Returns this transform as it takes the nearest voxel. One that interpolates has None for its usual `mode`."""
        if not any(field.name == "mode" and field.default is None for field in dataclasses.fields(self)):  # type: ignore[arg-type]
            return self
        usual = {field.name: field.default for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        blurs = {name: usual[name] for name in ("anti_aliasing", "anti_aliasing_sigma") if name in usual}
        ends = {"align_corners": None} if usual.get("align_corners", False) is None else {}
        return dataclasses.replace(self, mode="nearest", **blurs, **ends)  # type: ignore[type-var]

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        """`steps` holds this transform with each key's own arguments."""
        for key, step in steps.items():
            trace[key] = step.apply(trace[key] if step.needs_channel_axis else trace.raw(key))

    def apply(self, volume: Volume) -> Volume:
        raise NotImplementedError

    def paths(self, item: Any) -> list[Any]:
        values = unpacked(item)[1]
        return [path for key in values for path in self.paths_in(values, key)]


class RandomTransform(ArrayTransform):
    """Applied to the rows that win the coin `prob`, which all keys share; so do they every draw of one name."""

    @property
    def is_cacheable(self) -> bool:
        return False

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        with trace.scope.only(trace.draws.bernoulli(getattr(self, "prob", 1))):
            super().lower_keys(trace, steps)
        for key, step in steps.items():
            trace[key] = step.drawn_or_not(trace.raw(key))

    def drawn_or_not(self, volume: Volume) -> Volume:
        """What happens to every row, such as a change of type."""
        return volume


class DictForm(Transform):
    """`form` on `keys`. Its arguments in `per_key` may be given once for each key.

    The other arguments follow `keys` in the form's order, or in `order` where MONAI's dict form has another.
    """

    form: ClassVar[type[ArrayTransform]]
    per_key: ClassVar[tuple[str, ...]]
    may_repeat_keys: ClassVar[bool] = False
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, form: type[ArrayTransform] | None = None, per_key: str = "", order: str = "") -> None:
        if form is None:
            return
        cls.form, cls.per_key, cls.__doc__ = form, tuple(per_key.split()), cls.__doc__ or inspect.getdoc(form)
        own = dict(inspect.signature(form).parameters)
        names = order.split() or [name for name, p in own.items() if name != "lazy" and p.kind != p.KEYWORD_ONLY]
        names += [
            name for name in ("allow_missing_keys", "lazy") if name not in names and (name in own or name != "lazy")
        ]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        own["keys"] = inspect.Parameter("keys", kind)
        own["allow_missing_keys"] = inspect.Parameter("allow_missing_keys", kind, default=False)
        by_name = [p for name, p in own.items() if p.kind == p.KEYWORD_ONLY and name not in names]
        cls.__signature__ = inspect.Signature([*(own[name].replace(kind=kind) for name in ["keys", *names]), *by_name])

    def __init__(self, keys: Keys, *arguments: Any, **named: Any) -> None:
        try:
            bound = self.__signature__.bind(keys, *arguments, **named)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}. It takes {', '.join(self.__signature__.parameters)}") from None
        bound.apply_defaults()
        bound.arguments.update({name: for_planning(value) for name, value in bound.arguments.items()})
        self.keys: tuple[Key, ...] = as_tuple(keys)
        self._arguments = {**bound.arguments, "keys": self.keys}
        is_distinct = self.may_repeat_keys or len(set(self.keys)) == len(self.keys)
        require(self.keys and is_distinct, f"keys must name each key once, got {keys!r}")
        shared = {name: value for name, value in bound.arguments.items() if name not in ("keys", "allow_missing_keys")}
        varying = {name: shared.pop(name) for name in self.per_key if isinstance(shared[name], list | tuple)}
        for name, values in varying.items():
            require(
                len(values) == len(self.keys), f"{name} needs one value, or one for each of {self.keys}: {values!r}"
            )
        self.steps = {
            key: self.form(**shared, **{name: values[i] for name, values in varying.items()})
            for i, key in enumerate(self.keys)
        }
        self._first = self.steps[self.keys[0]]

    def __setattr__(self, name: str, value: Any) -> None:
        """Its arguments are as frozen as those of the array form, since setting one would have no effect."""
        if "_first" in vars(self) and name in self.__signature__.parameters:
            raise dataclasses.FrozenInstanceError(f"cannot set {name} of {self.name}. Build another one in its place")
        super().__setattr__(name, value)

    @property
    def arguments(self) -> dict[str, Any]:
        return self._arguments

    @property
    def is_cacheable(self) -> bool:
        return all(step.is_cacheable for step in self.steps.values())

    @property
    def takes_mask(self) -> bool:
        return all(step.takes_mask for step in self.steps.values())

    @property
    def fallback(self) -> str | None:
        return self._first.fallback

    def written_keys(self) -> frozenset[Key] | None:
        return frozenset(self.keys).union(*(step.other_written_keys(key) for key, step in self.steps.items()))

    def label_keys(self) -> frozenset[Key]:
        return self._first.label_keys()

    def may_remove_nan(self) -> bool:
        return self._first.may_remove_nan()

    def index_step(self, written: frozenset[Key] | None) -> Step | None:
        index = self._first.index_step(written)
        return index if index is None or self.originals else AlignedIndex(index)

    def paths(self, item: Any) -> list[Any]:
        values = unpacked(item)[1]
        return [path for key, step in self.steps.items() if key in values for path in step.paths_in(values, key)]

    def preparation(self) -> Callable[[Any], Any] | None:
        if self._first.key_preparation() is None:
            return None
        work = {key: prepare for key, step in self.steps.items() if (prepare := step.key_preparation())}

        def prepared(item: Any) -> Any:
            if not isinstance(item, dict | Mapping):
                return item  # `lower` says what is wrong
            return {key: work[key](value, key) if key in work else value for key, value in item.items()}

        return prepared

    def present(self, trace: Trace) -> dict[Key, ArrayTransform]:
        if trace.form is not dict and not all(key in trace for key in self.keys):
            raise trace.error(f"{self.name} needs a dict with the keys {list(self.keys)}, but the sample is not one")
        if not self._arguments["allow_missing_keys"]:
            for key in self.keys:
                trace.require(key)
        return {key: step for key, step in self.steps.items() if key in trace}

    def lower(self, trace: Trace) -> None:
        steps = self.present(trace)
        if self.form.role != "spatial" or self.originals:
            return self._first.lower_keys(trace, steps) if steps else None
        images = {key: step for key, step in steps.items() if not is_number_or_vector(trace, key)} or steps
        guides = [key for name, key in self._arguments.items() if name in _GUIDES and key is not None and key in trace]
        with aligned(trace, [*images, *guides], self):
            if images:
                self._first.lower_keys(trace, images)
