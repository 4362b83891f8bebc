"""A picture of what the model is fed: patches in three planes, with their labels overlaid."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import cycle, islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from gpuload.cache.cache import Cache
from gpuload.core import figures
from gpuload.core.conventions import is_label_name
from gpuload.core.errors import DataError
from gpuload.core.text import printable
from gpuload.loader.collate import list_data_collate
from gpuload.loader.epochs import Stream
from gpuload.loader.fetcher import END
from gpuload.loader.fused import FusedFetcher
from gpuload.loader.indexing import CachedItems
from gpuload.loader.order import Pass
from gpuload.loader.pipeline import Pipeline
from gpuload.loader.schedule import OwnSchedule
from gpuload.loader.seeding import generators_seeded
from gpuload.primitives.items import unpacked
from gpuload.primitives.structs import Array
from gpuload.transforms.arguments import whole_numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CLASS_COLOURS = (figures.ORANGE, figures.SKY, figures.GREEN, figures.YELLOW, figures.PINK, figures.BLUE)
_MOST_IN_LEGEND = 12
_PICTURES_PER_ROW = 8
_INCHES = 1.6
_VALUES_SAMPLED = 100_000


class Patch(NamedTuple):
    """`image` has its channels first, `classes` is a map with none, and `caption` stands for any other label."""

    image: Array
    classes: Array | None
    caption: str


def preview(
    pipeline: Pipeline, loader: Any, path: figures.PathLike, count: int, seed: int, channel: int | None
) -> Path:
    """Draws one patch each of `count` samples, built afresh, so that no cache has to fill for it."""
    whole_numbers("seed", seed, least=0)
    fetcher = pipeline.decision().fetcher
    with generators_seeded(seed):
        if isinstance(fetcher, FusedFetcher):
            twin, order = _uncached_twin(fetcher), np.random.default_rng(seed).permutation(fetcher.samples()).tolist()
            batches = (list_data_collate([_drawable(twin[sample])]) for sample in cycle(order))
            return draw_batches(batches, path, count, channel, fetcher.split.label_keys, per_batch=1)
        # Anything else gives real batches, in a pass that no epoch counts.
        size = len(pipeline.dataset) if pipeline.original.takes_order else 0
        shuffled = OwnSchedule(np.arange(size), seed, 0, seed, loader.batch_size or 1, False)
        run = Pass(shuffled, 0, shuffled.length if size else None, 0, Stream(seed, 0), Stream(seed, 0))
        with closing(fetcher.open(run, 0, pipeline.torch_loader(loader))) as cursor:
            numbers = range(shuffled.length) if size else itertools.count()
            return draw_batches(
                takewhile(lambda batch: batch is not END, map(cursor.batch, numbers)), path, count, channel
            )


def _drawable(item: Any) -> Any:
    """Returns a sample, or its crops, without the values that are not drawn and may not collate."""
    if isinstance(item, list):
        return list(map(_drawable, item))
    kinds = torch.Tensor | np.ndarray | np.number | int | float
    return {key: value for key, value in item.items() if isinstance(value, kinds)} if isinstance(item, dict) else item


def _uncached_twin(fetcher: FusedFetcher) -> CachedItems:
    """Returns the same samples and recipe, sharing no cache, counter or generator with the original."""
    split, options = fetcher.split.unfused(), fetcher.cache.options
    with suppress(Exception):  # A step of the user's may hold a lock or a file.
        split = copy.deepcopy(split)
    return CachedItems(Cache(fetcher.cache.data, split, replace(options, capacity=0, store=None)))


def draw_batches(
    batches: Iterable[Any],
    path: figures.PathLike,
    count: int,
    channel: int | None,
    label_keys: Collection[Hashable] = (),
    per_batch: int | None = None,
) -> Path:
    """Draws the first `count` patches of `batches`, at most `per_batch` from each."""
    whole_numbers("count", count, least=1)
    whole_numbers("channel", channel, least=0, optional=True)
    path = figures.picture_path(path)
    patches = list(islice((p for batch in batches for p in islice(patches_of(batch, label_keys), per_batch)), count))
    if not patches:
        raise DataError("the loader gave no batch to draw")
    if channel is not None and channel >= (channels := min(len(patch.image) for patch in patches)):
        raise ValueError(f"channel must be below {channels}, the images' number of channels, got {channel}")
    is_3d = patches[0].image.ndim == 4
    columns = len(patches) if is_3d else min(len(patches), _PICTURES_PER_ROW)
    rows = 3 if is_3d else -(-len(patches) // columns)
    values = sorted({int(v) for patch in patches if patch.classes is not None for v in np.unique(patch.classes)} - {0})
    colours = {value: _CLASS_COLOURS[index % len(_CLASS_COLOURS)] for index, value in enumerate(values)}
    images = [_shown(patch.image, channel) for patch in patches]
    low, high = _window(images)
    with figures.figure(path, max(3, _INCHES * columns), (_INCHES + 0.2) * rows + 0.8) as drawn:
        from matplotlib.patches import Patch as Swatch

        grid = drawn.subplots(rows, columns, squeeze=False)
        for axes in grid.flat:
            axes.set_axis_off()
        drawn.suptitle(f"Black is {low:.3g}, white is {high:.3g}", fontsize=9)
        for panels, patch, image in zip(grid.T if is_3d else grid.reshape(-1, 1), patches, images, strict=False):
            _draw_patch(panels, patch, np.clip((image - low) / (high - low), 0, 1), colours)
        if swatches := [Swatch(color=colours[value], label=f"class {value}") for value in values[:_MOST_IN_LEGEND]]:
            drawn.legend(handles=swatches, loc="outside lower center", ncols=max(2, columns), frameon=False)
    return path


def patches_of(batch: Any, label_keys: Collection[Hashable] = ()) -> Iterator[Patch]:
    form, values = unpacked(batch)
    if form is list and batch and isinstance(batch[0], Mapping):  # torch collates a list of crops into one of batches
        for inner in batch:
            yield from patches_of(inner, label_keys)
        return
    arrays = {key: value for key, value in values.items() if isinstance(value, torch.Tensor | np.ndarray)}
    labels = [key for key in arrays if key in label_keys or is_label_name(key)]
    images = [key for key, value in arrays.items() if 3 <= value.ndim <= 5]
    if not images:
        raise DataError(f"a batch holds no 2D or 3D image to draw. Its keys are {list(values)}")
    image_key = min(images, key=lambda key: (key in labels, key != "image"))
    others = [key for key in (labels if form is dict else arrays) if key != image_key]
    for row in range(len(arrays[image_key])):
        image = _numpy(arrays[image_key][row])
        label = _numpy(arrays[others[0]][row]) if others else None
        yield _patch(image if image.ndim > 2 else image[None], label)


def _numpy(values: Any) -> Array:
    return torch.as_tensor(values).detach().as_subclass(torch.Tensor).float().cpu().numpy()


def _patch(image: Array, label: Array | None) -> Patch:
    if label is None:
        return Patch(image, None, "")
    grid = image.shape[1:]
    if label.shape[-len(grid) :] != grid:
        shown = " ".join(f"{value:g}" for value in label.flat) if label.size <= 4 else f"of shape {label.shape}"
        return Patch(image, None, f"label {shown}")
    label = np.nan_to_num(label).reshape(-1, *grid)
    if len(label) == 1:
        return Patch(image, label[0].round().astype(int), "")
    masks = label > 0.5
    if (masks.sum(0) == 1).all():  # one-hot, with the background first
        return Patch(image, masks.argmax(0), "")
    classes = np.zeros(grid, int)
    for index in np.argsort(-masks.reshape(len(masks), -1).sum(1)):  # nested regions: the smallest ends on top
        classes[masks[index]] = index + 1
    return Patch(image, classes, "")


def _shown(image: Array, channel: int | None) -> Array:
    is_colour = channel is None and image.ndim == 3 and len(image) == 3
    return np.moveaxis(image, 0, -1) if is_colour else image[channel or 0]


def _window(images: list[Array]) -> tuple[float, float]:
    """One for all patches, or it would hide what the recipe does to intensities."""
    values = np.concatenate([image.flat[:: image.size // _VALUES_SAMPLED + 1] for image in images])
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [0.5, 99.5]) if values.size else (0, 1)
    return low, high if high > low else low + 1


def _draw_patch(panels: Iterable[Axes], patch: Patch, image: Array, colours: Mapping[int, str]) -> None:
    classes = np.zeros(patch.image.shape[1:], int) if patch.classes is None else patch.classes
    heading = " x ".join(map(str, classes.shape)) + (f"\n{patch.caption}" if patch.caption else "")
    for axis, axes in enumerate(panels):
        if classes.ndim == 2:
            _draw_slice(axes, image, classes, colours, "upper")
        else:
            areas = np.moveaxis(classes != 0, axis, 0).sum((1, 2))
            index = int(areas.argmax()) if areas.any() else len(areas) // 2
            _draw_slice(axes, image.take(index, axis).T, classes.take(index, axis).T, colours, "lower")
            heading = (f"{heading}\n" if axis == 0 else "") + f"{'xyz'[axis]} = {index}"
        axes.set_title(printable(heading), fontsize=8, pad=2)


def _draw_slice(axes: Axes, image: Array, classes: Array, colours: Mapping[int, str], origin: Any) -> None:
    from matplotlib.colors import to_rgba

    overlay = np.zeros((*classes.shape, 4))
    for value in colours.keys() & np.unique(classes).tolist():
        overlay[classes == value] = to_rgba(colours[value], 0.45)
    axes.imshow(image, cmap="gray", vmin=0, vmax=1, origin=origin, interpolation="nearest")
    axes.imshow(overlay, origin=origin, interpolation="nearest")
