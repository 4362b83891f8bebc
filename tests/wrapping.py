"""What tests of `wrap` share."""

import monai.transforms as M
import numpy as np
import torch

from tests.support import numpy, scan_head

BOTH = ("image", "label")


def head():
    """No nearest-neighbour ties occur between these spacings and those of `write_scans`."""
    steps = scan_head(M)
    steps[3] = M.Spacingd(BOTH, (1.0, 1.013, 1.171), mode=("bilinear", "nearest"))
    return steps


def form_of(batch):
    """Its keys, types, shapes and dtypes."""
    if isinstance(batch, dict):
        return {key: dict if str(key).endswith("_meta_dict") else form_of(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch), [form_of(value) for value in batch]
    return (type(batch), tuple(batch.shape), batch.dtype) if isinstance(batch, torch.Tensor) else type(batch)


def assert_alike(ours, theirs):
    """Batches, or lists of them: of one form, and equal in values and affines up to float32 rounding."""
    assert form_of(ours) == form_of(theirs), (form_of(ours), form_of(theirs))
    if isinstance(theirs, dict):
        keys = [key for key in theirs if not str(key).endswith("_meta_dict")]
        ours, theirs = [ours[key] for key in keys], [theirs[key] for key in keys]
    if isinstance(theirs, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_alike(mine, other)
    elif isinstance(theirs, torch.Tensor):
        scale = max(1.0, float(np.abs(numpy(theirs).astype(float)).max()))
        np.testing.assert_allclose(numpy(ours), numpy(theirs), rtol=0, atol=2e-5 * scale)
        if hasattr(theirs, "applied_operations"):
            np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-5)
    else:
        assert ours == theirs, (ours, theirs)


def ids_of(batches):
    return [int(value) for batch in batches for value in batch["id"]]
