"""Puts predictions back on the grids of the scans that they were made from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpuload.core.image import Image
from gpuload.datasets.dataset import Folder
from gpuload.interop.adapters import adapter_for
from gpuload.io.formats import image_suffix
from gpuload.primitives import pointwise
from gpuload.primitives.history import Meta
from gpuload.primitives.resample import warp
from gpuload.primitives.structs import Array
from gpuload.primitives.tags import metadata
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import option, require
from gpuload.transforms.base import ArrayTransform
from gpuload.transforms.spatial.sampling import sampler


class _Warp(ArrayTransform):
    matrix: Array
    shape: tuple[int, ...]
    mode: str
    padding_mode: str

    def apply(self, volume: Volume) -> Volume:
        how = sampler(volume, self.mode, self.padding_mode, precise=True)
        return warp(pointwise.cast(volume, torch.float32), self.matrix[..., None], np.array(self.shape)[:, None], how)


def restore(
    prediction: torch.Tensor, like: torch.Tensor, *, mode: str | None = None, folder: Folder | None = None
) -> Any:
    """The prediction as an Image on its source scan's grid, or a list of them for a batch. Unseen voxels are 0.

    `like` is the image or the batch that the loader gave, with `meta=True`. `mode` is "nearest" or "linear"; by
    default, floats are interpolated and whole numbers are not. With a `folder`, each is saved there as NIfTI.
    """
    known = adapter_for([like]).geometry_of(like) or metadata(like)
    is_batch = isinstance(known, list)
    metas = known if isinstance(known, list) else [known]
    values = torch.as_tensor(prediction).detach().as_subclass(torch.Tensor)
    rows, grid = values if is_batch else values[None], tuple(like.shape[1 + is_batch :])
    require(
        rows.shape[:1] == (len(metas),) and grid in (rows.shape[1:], rows.shape[2:]),
        f"the prediction has the shape {tuple(values.shape)}, which does not fit the image's, {tuple(like.shape)}",
    )
    mode = option("mode", mode or ("linear" if values.is_floating_point() else "nearest"), ("nearest", "linear"))
    images = [_on_source_grid(row.reshape(-1, *grid), meta, mode) for row, meta in zip(rows, metas, strict=True)]
    if folder is not None:
        _save(images, metas, Path(folder))
    return images if is_batch else images[0]


def _on_source_grid(values: torch.Tensor, meta: Meta, mode: str) -> Image:
    ndim, source = values.ndim - 1, np.eye(4) if meta.original_affine is None else meta.original_affine
    require(len(meta.original_shape) == ndim, f"{meta.source} has {len(meta.original_shape)} axes, and not {ndim}")
    matrix = np.linalg.solve(meta.affine, source)[:ndim, [*range(ndim), 3]]
    restored = _Warp(matrix, meta.original_shape, mode, "border")(values.float())
    # Drawn in a little, so that a voxel exactly on the rim counts as seen whichever way it rounds.
    inward = matrix * (1 - 1e-7)
    inward[:, -1] += 1e-7 * (np.array(values.shape[1:]) - 1) / 2
    seen = _Warp(inward, meta.original_shape, "nearest", "zeros")(torch.ones_like(values[:1], dtype=torch.float32))
    keeps_type = mode == "nearest" and not values.is_floating_point()
    restored = torch.where(seen > 0, restored, 0).to(values.dtype if keeps_type else torch.float32)
    return Image(restored.cpu().numpy(), source.copy())


def _save(images: list[Image], metas: list[Meta], folder: Path) -> None:
    import nibabel

    sources = [Path(meta.source) for meta in metas]
    paths = [folder / f"{s.name[: len(s.name) - len(image_suffix(s.name))]}.nii.gz" for s in sources]
    for path, source in zip(paths, sources, strict=True):
        require(paths.count(path) == 1, f"two images of this batch would both be saved as {path}")
        require(path.resolve() != source.resolve(), f"saving would overwrite the scan {source}. Choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for image, path in zip(images, paths, strict=True):
        array = image.array.reshape(*image.array.shape, *[1] * (4 - image.array.ndim))
        array = array[0] if len(array) == 1 else np.moveaxis(array, 0, -1)
        if array.dtype in (np.bool_, np.int64):  # which few viewers open
            array = array.astype(np.uint8 if array.min() >= 0 and array.max() < 256 else np.int32)
        nibabel.save(nibabel.Nifti1Image(array, image.affine), path)  # type: ignore[no-untyped-call]
