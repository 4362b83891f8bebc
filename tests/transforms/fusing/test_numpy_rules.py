"""Functions on which Dynamo's imitation of NumPy differs from NumPy, but not on the first sample."""

import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.support import numpy

TENTH = np.float64(0.1)


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (lambda x: (x / 100 * 100).astype(np.int16), True),
        (lambda x: np.where(x > 0, 0.7, 0.0) * 100 >= 70 - 1e-9 + (x > 9) * 2e-9, True),
        (lambda x: np.isnan(np.sign(np.sqrt(x))), True),
        (lambda x: (torch.from_numpy(x) * TENTH == 0.9).numpy(), True),
        (lambda x: np.square(x).astype(np.float32), False),
        (lambda x: np.sqrt(x.astype(np.uint8)).astype(np.float32), False),
    ],
    ids=["division", "where", "sign", "scalar", "overflow", "float16"],
)
def test_later_samples_get_numpys_values(function, is_fused):
    images = [np.zeros((1, 20, 25), np.int16), np.arange(-100, 400, dtype=np.int16).reshape(1, 20, 25)]
    dataset = gpuload.Dataset([{"image": image} for image in images], T.Lambdad("image", function), device="cpu")
    with np.errstate(invalid="ignore"):
        for item, image in zip(dataset, images, strict=True):
            np.testing.assert_array_equal(numpy(item["image"]), function(image), strict=True)
    assert (dataset.plan.fallbacks == []) == is_fused, dataset.plan.fallbacks
