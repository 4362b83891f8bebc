"""The type and the device in which values are handed over."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
import torch

from gpuload.backend import check_device
from gpuload.core.dtypes import as_dtype
from gpuload.primitives import pointwise
from gpuload.primitives.items import Key, column, is_image
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import option
from gpuload.transforms.base import ArrayTransform, DictForm, DType

Place = torch.device | str | int | None


def sent_to(volume: Volume, device: Place) -> Volume:
    """The work stays on the dataset's device; the result is moved."""
    return volume if device is None else volume.but(deliver=str(torch.device(device)))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):  # NumPy would refuse tensors on a GPU
        return all(isinstance(entry, torch.Tensor) or _is_numeric(entry) for entry in value)
    return np.asarray(value).dtype.kind in "biuf"


class OnAnyValue(ArrayTransform):
    """Images go through the kernels. Other values, such as class numbers, go through `convert` one by one."""

    @property
    def needs_channel_axis(self) -> bool:
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key, step in steps.items():
            values = trace.values[key]
            if isinstance(values, Volume) or is_image(values[0]):
                trace[key] = step.apply(trace.raw(key))
            else:
                trace[key] = column(step._converted(trace, key, row, value) for row, value in enumerate(values))

    def _converted(self, trace: Trace, key: Key, row: int, value: Any) -> Any:
        try:
            return self.convert(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise trace.error(f"{self.name} cannot take {reprlib.repr(value)}: {error}", key, row) from error

    def convert(self, value: Any) -> Any:
        raise NotImplementedError


class Conversion(OnAnyValue):
    def check(self) -> None:
        check_device(getattr(self, "device", None))

    @property
    def gives_numpy(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        if volume.traits.is_listed:
            return volume
        tracked = volume.traits.tracked and getattr(self, "track_meta", None) is not False
        result = pointwise.cast(volume.changed(), self.output_dtype(volume)).but(tracked=tracked)
        if self.gives_numpy:
            return result.but(deliver="numpy")
        return sent_to(result, getattr(self, "device", None))

    def convert(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self.convert(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple) and not getattr(self, "wrap_sequence", True):
            return type(value)(map(self.convert, value))
        if not isinstance(value, torch.Tensor) and not _is_numeric(value):
            return value
        dtype = getattr(self, "dtype", None)
        if isinstance(value, list | tuple) and any(isinstance(entry, torch.Tensor | np.ndarray) for entry in value):
            value = torch.stack([torch.as_tensor(entry) for entry in value])
        tensor = torch.as_tensor(
            value, dtype=None if dtype is None else as_dtype(dtype), device=getattr(self, "device", None)
        )
        return tensor.cpu().numpy() if self.gives_numpy else tensor


class EnsureType(Conversion):
    """Hands the value over as a tensor or a NumPy array. With `track_meta=False`, it carries no affine from here."""

    data_type: str = "tensor"
    dtype: DType = None
    device: Place = None
    wrap_sequence: bool = True
    track_meta: bool | None = None

    def check(self) -> None:
        super().check()
        option("data_type", self.data_type, ("tensor", "numpy"))

    @property
    def gives_numpy(self) -> bool:
        return self.data_type.lower() == "numpy"


class EnsureTyped(DictForm, form=EnsureType, per_key="dtype"): ...


class ToTensor(Conversion):
    """Hands the value over as a tensor."""

    dtype: DType = None
    device: Place = None
    wrap_sequence: bool = True
    track_meta: bool | None = None


class ToTensord(DictForm, form=ToTensor): ...


class ToNumpy(Conversion):
    """Hands the value over as a NumPy array, which carries no affine."""

    dtype: DType = None
    wrap_sequence: bool = True

    @property
    def gives_numpy(self) -> bool:
        return True

    def convert(self, value: Any) -> Any:
        """Python's floats stay float64, as NumPy has them. Through torch they would become float32."""
        is_wrapped = isinstance(value, list | tuple) and self.wrap_sequence
        if is_wrapped and _is_numeric(value):
            return np.asarray([self.convert(entry) for entry in value])
        return super().convert(np.asarray(value) if isinstance(value, float) else value)


class ToNumpyd(DictForm, form=ToNumpy): ...


class CastToType(Conversion):
    """Converts to `dtype`. Whole types truncate, then wrap around."""

    call_order = ("dtype",)

    dtype: DType = np.float32


class CastToTyped(DictForm, form=CastToType, per_key="dtype"): ...


class ToDevice(Conversion):
    """Hands the value over on `device`, ready to use whether or not it is `non_blocking`."""

    device: Place
    _: KW_ONLY
    dtype: DType = None
    non_blocking: bool = False


class ToDeviced(DictForm, form=ToDevice): ...
