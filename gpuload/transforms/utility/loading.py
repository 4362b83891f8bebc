"""The steps that read files."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
import torch

from gpuload import io
from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io.options import ReadOptions
from gpuload.io.placing import on_grid
from gpuload.primitives import pointwise
from gpuload.primitives.items import Key, column, packed, unpacked
from gpuload.primitives.steps import Placed, Step
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, require, unsupported
from gpuload.transforms.base import ArrayTransform, DictForm, DType

_CHANNEL_DIMS = {"first": 0, "last": -1, "none": float("nan")}


class Decoder(ABC):
    """Reads files by another library's rules, for a step that `wrap` has taken from a script.

    It is no part of a cache key. Its `revision` stands in for it, file by file.
    """

    @abstractmethod
    def decode(self, paths: Sequence[Any]) -> StoredImage: ...

    @abstractmethod
    def revision(self, paths: Sequence[str]) -> str:
        """Empty if the files read as gpuload's own reader of release 0.1.0 read them. Never raises."""


class _Decoded:
    __slots__ = ("image", "source")

    def __init__(self, image: StoredImage, source: str) -> None:
        self.image, self.source = image, source

    @property
    def nbytes(self) -> int:
        return self.image.voxels.nbytes


def _with_labels_placed(values: dict[Key, Any]) -> dict[Key, Any]:
    """Puts each DICOM segmentation object on the grid of the first other image of its sample."""
    decoded = {key: value for key, value in values.items() if type(value) is _Decoded}
    labels = [key for key, value in decoded.items() if value.image.omits_background]
    image = next((value.image for key, value in decoded.items() if key not in labels), None) if labels else None
    if image is None:
        return values
    for key in labels:
        try:
            placed = on_grid(decoded[key].image, image.affine, image.voxels.shape[1:])
        except DataError as error:
            raise DataError(error.cause, decoded[key].source, key) from None
        values[key] = _Decoded(placed, decoded[key].source)
    return values


class LoadImage(ArrayTransform):
    """Reads a file, a DICOM folder or a list of files (as channels). The format decides the reader.

    The arguments after `expanduser` are those of `gpuload.read`. A DICOM segmentation object is put on the grid of the
    first other image that is loaded with it.
    """

    reader: Decoder | None = None
    image_only: bool = True
    dtype: DType = np.float32
    ensure_channel_first: bool = False
    simple_keys: bool = False
    prune_meta_pattern: str | None = None
    prune_meta_sep: str = "."
    expanduser: bool = True
    _: KW_ONLY
    series: str | None = None
    window: bool = False
    segments: Sequence[int | str] | int | str | None = None
    npz_keys: Sequence[str] | str | None = None
    picture_mode: str | None = None

    def check(self) -> None:
        require(
            isinstance(self.reader, Decoder | None),
            f"the file's format decides the reader, so only reader=None is supported: {self.reader!r}",
        )
        unsupported(self, prune_meta_sep=".")
        re.compile(self.prune_meta_pattern or "")
        _ = self._options

    @functools.cached_property
    def _options(self) -> ReadOptions:
        return ReadOptions(**{field.name: getattr(self, field.name) for field in dataclasses.fields(ReadOptions)})

    @property
    def takes_mask(self) -> bool:
        return False

    def __call__(self, filename: Any, /, *arguments: Any, **overrides: Any) -> Any:
        require(not arguments and not overrides, f"{self.name} takes its arguments when it is built")
        return super().__call__(self._decode(filename, None))

    def _decode(self, source: Any, key: Key) -> _Decoded:
        if isinstance(source, _Decoded):
            return source
        try:
            if self.reader is not None:
                image = self.reader.decode(self._files(source))
            else:
                image = io.decode(source if self.expanduser else self._files(source), self._options)
        except DataError as error:
            raise type(error)(error.cause, error.source, key) from error.__cause__
        return _Decoded(image, str(source[0] if isinstance(source, list | tuple) else source))

    def _files(self, source: Any) -> list[Any]:
        resolve = os.path.expanduser if self.expanduser else os.path.abspath
        return [resolve(path) if isinstance(path, str | os.PathLike) else path for path in as_tuple(source)]

    def _loads(self, value: Any, key: Key) -> bool:
        """Of a tuple, the first entry and any other that names an image."""
        return not key or io.is_image_path(value)

    def paths_in(self, values: Mapping[Key, Any], key: Key) -> list[Any]:
        listed = self._files(values[key]) if self._loads(values[key], key) else []
        return [path for path in listed if isinstance(path, str)]

    def preparation(self) -> Callable[[Any], Any]:
        def prepared(item: Any) -> Any:
            form, values = unpacked(item)
            if form is dict:
                return item  # `lower` says what is wrong
            decoded = {k: self._decode(v, k) if self._loads(v, k) else v for k, v in values.items()}
            return packed(form, _with_labels_placed(decoded))

        return prepared

    def lower(self, trace: Trace) -> None:
        if trace.form is dict:
            return super().lower(trace)
        decoded = [
            key for key, value in trace.values.items() if not isinstance(value, Volume) and type(value[0]) is _Decoded
        ]
        self.lower_keys(trace, dict.fromkeys(decoded, self))

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key, step in steps.items():
            decoded: Any = trace.values[key]
            trace[key] = column(entry.image for entry in decoded)
            trace.known.pop(key, None)
            if warned := next((entry for entry in decoded if entry.image.warning), None):
                trace.scope.setting.warn_once(f"{warned.source}: {warned.image.warning}", "reading")
            volume = trace.raw(key, [entry.source for entry in decoded])
            volume = pointwise.cast(volume.changed(), step.output_dtype(volume))
            trace[key] = volume.but(layout="first") if step.ensure_channel_first else volume
            if not step.image_only:
                step.add_meta(trace, key, column(map(step._meta_dict, decoded)))

    def add_meta(self, trace: Trace, key: Key, dicts: Any) -> None:
        if trace.form is not None:
            raise trace.error("LoadImage(image_only=False) needs a bare path for a sample; use LoadImaged")
        trace.form, trace.values = tuple, {0: trace.values[key], 1: dicts}

    def _meta_dict(self, decoded: _Decoded) -> dict[str, Any]:
        """Only keys that `simple_keys` would keep."""
        image = decoded.image
        meta = {
            "filename_or_obj": decoded.source,
            "affine": torch.tensor(image.affine),
            "original_affine": image.affine.copy(),
            "spatial_shape": np.array(image.voxels.shape[1:]),
            "original_channel_dim": _CHANNEL_DIMS["none" if image.unmarked else image.channel_axis],
            "space": "RAS",
        }
        pruned = self.prune_meta_pattern
        return {name: value for name, value in meta.items() if pruned is None or not re.search(pruned, name)}


def revisions(step: Step, item: Any) -> list[str]:
    """Names the rules by which `step` reads the files of `item` otherwise than release 0.1.0 did.

    Cache keys include these, so that only the entries of such files are rebuilt. For most files there are none.
    """
    values = unpacked(item)[1]
    loaders = step.steps if isinstance(step, DictForm) else dict.fromkeys(values, step)
    found = []
    for key, loader in loaders.items():
        if key in values and isinstance(loader, LoadImage) and (paths := loader.paths_in(values, key)):
            revision = io.revision(paths) if loader.reader is None else loader.reader.revision(paths)
            found += [f"{key}: {revision}"] if revision else []
    return found


class _LoadKey(LoadImage):
    _: KW_ONLY
    meta_keys: Key = None
    meta_key_postfix: str = "meta_dict"
    overwriting: bool = False

    def _loads(self, value: Any, key: Key) -> bool:
        return True

    def key_preparation(self) -> Callable[[Any, Key], Any]:
        return self._decode

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return () if self.image_only else (self.meta_keys or f"{key}_{self.meta_key_postfix}",)

    def add_meta(self, trace: Trace, key: Key, dicts: Any) -> None:
        [name] = self.other_written_keys(key)
        if name in trace and not self.overwriting:
            raise trace.error("the sample already has this key, and overwriting=False", name)
        trace[name] = dicts


class LoadImaged(
    DictForm,
    form=_LoadKey,
    per_key="reader meta_keys meta_key_postfix series window picture_mode",
    order="reader dtype meta_keys meta_key_postfix overwriting image_only ensure_channel_first simple_keys "
    "prune_meta_pattern prune_meta_sep allow_missing_keys expanduser",
):
    def preparation(self) -> Callable[[Any], Any]:
        decode = super().preparation()
        assert decode is not None
        return lambda item: _with_labels_placed(decode(item)) if isinstance(item, Mapping) else item


def _require_stored_axes(as_closest_canonical: bool) -> None:
    require(
        not as_closest_canonical,
        "only as_closest_canonical=False is supported: put Orientation with axcodes='RAS' after the channel axis",
    )


class LoadNifti(ArrayTransform):
    """Reads a file, with a dict of metadata unless `image_only`. From older tutorials; LoadImage has replaced it."""

    as_closest_canonical: bool = False
    image_only: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        _require_stored_axes(self.as_closest_canonical)

    def _loader(self) -> LoadImage:
        return LoadImage(image_only=self.image_only, dtype=self.dtype)

    def placed(self, position: tuple[int, ...] = (0,), lazy: bool | None = None) -> list[Placed]:
        return self._loader().placed(position, lazy)

    def __call__(self, filename: Any, /, *arguments: Any, **overrides: Any) -> Any:
        return self._loader()(filename, *arguments, **overrides)


class _LoadNiftiKey(_LoadKey):
    image_only: bool = False
    _: KW_ONLY
    as_closest_canonical: bool = False

    def check(self) -> None:
        super().check()
        _require_stored_axes(self.as_closest_canonical)


class LoadNiftid(DictForm, form=_LoadNiftiKey, order="as_closest_canonical dtype meta_key_postfix overwriting"):
    """Reads files, and puts a dict of metadata beside each. From older tutorials; LoadImaged has replaced it."""
