"""Drawing crop centres by label.

A *classes* volume holds each voxel's class, or -1 for none; with several channels, a voxel may be in several classes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from gpuload.core.dtypes import DTYPES
from gpuload.primitives import channels, geometry, pointwise
from gpuload.primitives.program import Program
from gpuload.primitives.source import Source, row_major
from gpuload.primitives.structs import Array, Pointer, Struct, f64, i32, i64
from gpuload.primitives.volume import Traits, Volume

_BITS = 32
_FILLS = np.arange(1, _BITS + 1)
_MOST_WORDS_PER_LINE = 1 << 14  # so that even 2^31 voxels make few enough lines for a grid


class Index(NamedTuple):
    """Finds the n-th voxel of a class with one read, from about two bits a voxel however many classes there are.

    `words` has an int64 for every 32 voxels in row-major order that hold any of a class: their number in the upper
    half, and a bit for each member in the lower. They are sorted by class, then by how many bits are set, and
    `counts` (classes, 32 for each row) says how many there are of each sort. So the rank of a voxel names its word.
    """

    words: Volume
    counts: Array


def build_index(classes: Volume, count: int) -> Index:
    scope, voxels = classes.scope, classes.extent.prod(axis=0)
    words = -(-voxels // _BITS)
    out = scope.program.allocate(scope.rows.batch, words * count, torch.int32, [int(words.sum()) * count])
    shape = np.stack([-(-words // _MOST_WORDS_PER_LINE), np.minimum(words, _MOST_WORDS_PER_LINE), np.ones_like(words)])
    sizes = {"shape": i32(shape), "size": i32(classes.extent), "channels": i32(classes.channels), "classes": i32(count)}
    scope.launch(Struct("ClassBits", **sizes, out=out, inner=classes.node), shape, classes.voxels)
    scope.program.note("index the labels", frozenset({scope.position}))

    dense = scope.program.result(out)
    used = dense.nonzero()[:, 0]
    bits, (word, of_class) = dense[used].cpu().numpy().view(np.uint32), np.divmod(used.cpu().numpy(), count)
    firsts = np.cumsum(words) - words
    row = np.searchsorted(firsts, word, side="right") - 1
    sort = (row * count + of_class) * _BITS + np.bitwise_count(bits) - 1
    sorts = scope.count * count * _BITS
    order = np.argsort(sort.astype(np.min_scalar_type(sorts)), kind="stable")  # a radix sort, where they are short
    counts = np.bincount(sort, minlength=sorts).reshape(scope.count, count, _BITS)
    records = torch.from_numpy(np.append(((word - firsts[row]) << _BITS | bits)[order], 0)).to(dense.device)

    lengths = counts.sum(axis=(1, 2))
    extent = np.stack([np.ones_like(lengths), np.ones_like(lengths), np.maximum(lengths, 1)])
    data = Pointer(None, records.data_ptr() + 8 * (np.cumsum(lengths) - lengths), i64(0))
    source = Source(data, row_major(extent), i64(DTYPES.index(torch.int64)), 1, extent, owners=(records,))
    per_row = np.fromiter(counts, object, scope.count)
    return Index(Volume(scope, source, Traits(torch.int64, 1, 1, tracked=False), extent, classes.history), per_row)


def class_sizes(counts: Array) -> Array:
    """(classes, rows)."""
    return np.asarray((np.stack(list(counts)) @ _FILLS).T)


def draw_from_index(index: Index, extent: Array, ratios: Array) -> Array:
    """Centres (3, rows), known to the host. It reads only cached memory, so it never waits for the training step."""
    scope = index.words.scope
    if scope.setting.is_dry_run:
        return np.zeros_like(extent)
    _, first, of_row = np.unique(scope.rows.sample, return_index=True, return_inverse=True)
    counts = np.stack(list(index.counts[first]))
    word_ends = counts.reshape(len(first), -1).cumsum(axis=1).reshape(counts.shape)
    members = (counts * _FILLS).cumsum(axis=2)

    chosen = scope.draws.choice("class", ratios * (members[:, :, -1] > 0)[of_row].T)
    ends = members[of_row, chosen]
    rank = scope.draws.integers("voxel", 0, ends[:, -1] - 1)[0]
    sort = (ends <= rank[:, None]).sum(axis=1)
    back, bit = np.divmod(ends[np.arange(scope.count), sort] - 1 - rank, sort + 1)
    record = _read_words(index.words, word_ends[of_row, chosen, sort] - 1 - back)

    bits = record & (1 << _BITS) - 1
    position = np.zeros_like(bits)
    for width in (16, 8, 4, 2, 1):  # a binary search for the set bit of that number
        below = np.bitwise_count((bits >> position) & (1 << width) - 1)
        beyond = below <= bit
        position, bit = position + width * beyond, bit - below * beyond
    line, z = np.divmod((record >> _BITS) * _BITS + position, extent[2])
    return np.stack([*np.divmod(line, extent[1]), z])


def _read_words(words: Volume, at: Array) -> Array:
    device, rows = words.scope.setting.device, words.scope.rows
    with device.side_stream("upload"):
        program = Program(device, immediate=True)
        scope = replace(words.scope, program=program, rows=rows._replace(batch=np.zeros_like(rows.batch)))
        picked = geometry.crop(replace(words, scope=scope), at[None], np.ones((1, 1), np.int64))
        out = program.allocate(scope.rows.batch, i64(1), torch.int64, [scope.count])
        scope.launch(*picked.sink(out, row_major(picked.extent)), picked.voxels)
        return program.result(out).cpu().numpy()


def class_weights(classes: Volume, count: int) -> Volume:
    """A channel for each class, with 1 in its voxels."""
    spread = channels.select(classes, 0, 1, count) if classes.channels == 1 else classes
    return pointwise.apply(spread, Struct("IsChannel"))


def sum_weights(weights: Volume) -> tuple[Pointer, Pointer]:
    """The sums of every plane and of every line, which serve all crops of a sample."""
    scope, (x, y, z), count = weights.scope, weights.extent, weights.channels
    one = np.ones_like(x)
    lines, planes = scope.allocate(count * x * y, torch.float64), scope.allocate(count * x, torch.float64)
    of_lines = np.stack([one, x, y])
    sums = Source(lines, row_major(of_lines), i64(DTYPES.index(torch.float64)), count, of_lines)
    for value, shape, length, out, node in (
        ("float", np.stack([x, y, one]), z, lines, weights.active),
        ("double", np.stack([one, x, one]), y, planes, sums),
    ):
        sink = Struct("SumLines", value, shape=i32(shape), length=i32(length), channels=i32(count), out=out, inner=node)
        scope.launch(sink, shape, count * shape.prod(axis=0) * length)
    scope.program.note("sum the weights", weights.steps | {scope.position})
    return planes, lines


def draw_on_device(weights: Volume, sums: tuple[Pointer, Pointer], ratios: Array, size: Array) -> Pointer:
    """The starts of crops of `size`, as three ints for each row."""
    scope, single = weights.scope, np.ones((3, 1), np.int32)
    out = scope.allocate(3, torch.int32)
    sink = Struct(
        "PickStart",
        shape=single,
        size=i32(weights.extent),
        patch=i32(weights.on_all_axes(size, 1)),
        channels=i32(weights.channels),
        class_draw=f64(scope.draws.uniform("class")[0]),
        voxel_draw=f64(scope.draws.uniform("voxel")[0]),
        ratios=pointwise.per_channel(ratios),
        planes=sums[0],
        lines=sums[1],
        out=out,
        inner=weights.active,
    )
    scope.launch(sink, single, weights.extent.sum(axis=0))
    scope.program.note("draw the centres", frozenset({scope.position}))
    return out


def total_weights(weights: Volume, planes: Pointer) -> Array:
    """(channels, rows), read back from the sums of the planes."""
    count, lengths = weights.channels, weights.extent[0].tolist()
    sums = weights.scope.program.read(planes, np.float64, count * max(lengths)).T
    return np.array([row[: count * n].reshape(count, n).sum(axis=1) for row, n in zip(sums, lengths, strict=True)]).T
