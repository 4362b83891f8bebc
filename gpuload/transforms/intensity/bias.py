"""The smooth shading of an MRI coil."""

from __future__ import annotations

from functools import cache
from itertools import product

import numpy as np
import torch

from gpuload.primitives import pointwise
from gpuload.primitives.source import row_major, store
from gpuload.primitives.structs import Array, Struct, f32, i32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import pair, whole_numbers
from gpuload.transforms.base import DictForm, DType, RandomTransform


@cache
def _terms(ndim: int, degree: int) -> tuple[int, Array, Array]:
    """How many coefficients are drawn, which of them each term of BiasPlanes is (-1 for none), and its `first`."""
    degrees = range(degree + 1)
    if ndim == 3:
        drawn = asked = [term for term in product(degrees, repeat=3) if sum(term) <= degree]
    else:  # MONAI fills the lower triangle here, whatever the total degree
        asked = list(product((0,), degrees, degrees))
        drawn = [term for term in asked if term[1] >= term[2]]
    number = {term: index for index, term in enumerate(drawn)}
    asked = sorted(asked, key=lambda term: (term[2], -term[0], -term[1]))
    first = np.searchsorted([term[2] for term in asked], degrees)
    return len(drawn), np.array([number.get(term, -1) for term in asked]), first


def shaded(volume: Volume, degree: int, coefficients: Array, dtype: torch.dtype) -> Volume:
    """Multiplies by the exponential of a Legendre series, whose `coefficients` (terms, rows) are in MONAI's order."""
    scope, (_, order, first) = volume.scope, _terms(volume.ndim, degree)
    terms = f32(coefficients[order] * (order >= 0)[:, None])

    # Summing over two axes beforehand leaves each voxel degree + 1 terms, out of some degree^3 / 6.
    size = volume.extent[:2]
    extent, values = np.concatenate([np.ones_like(size[:1]), size]), (degree + 1) * size.prod(axis=0)
    fields = {"size": i32(size), "first": i32(first)[:, None], "terms": terms}
    node, planes = Struct("BiasPlanes", volume.ndim, degree, len(terms), **fields), scope.allocate(values * 4)
    scope.launch(store(node, torch.float32, degree + 1, extent, planes, row_major(extent)), extent, values)
    scope.program.note("sum the field's planes", frozenset({scope.position}))

    field = Struct("BiasField", costly=True, size=i32(volume.extent), degree=i32(degree), planes=planes)
    return pointwise.paint(volume, field, dtype)


class RandBiasField(RandomTransform):
    """Multiplies by the exponential of a Legendre series of `degree`, with coefficients drawn from `coeff_range`."""

    degree: int = 3
    coeff_range: tuple[float, float] = (0.0, 0.1)
    dtype: DType = np.float32
    prob: float = 0.1

    def check(self) -> None:
        whole_numbers("degree", self.degree, least=1)
        pair("coeff_range", self.coeff_range)

    def apply(self, volume: Volume) -> Volume:
        volume.require(volume.ndim > 1, lambda _: "a bias field needs two or three axes after the channel axis")
        count = _terms(volume.ndim, int(self.degree))[0]
        coefficients = volume.scope.draws.uniform("coefficients", *self.coeff_range, count)
        return shaded(
            volume.noted(coefficients=coefficients), int(self.degree), coefficients, self.output_dtype(volume)
        )


class RandBiasFieldd(DictForm, form=RandBiasField): ...
