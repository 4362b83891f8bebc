"""Python's fields are bound to the C++ members of the same name."""

import pytest
import torch

import gpuload
from gpuload.primitives import pointwise
from gpuload.primitives.structs import Struct, f32, i32
from gpuload.transforms.base import ArrayTransform


def compared(**fields):
    class Step(ArrayTransform):
        def apply(self, volume):
            return pointwise.apply(volume, Struct("Compare", **fields))

    return gpuload.Dataset([torch.arange(4.0).reshape(1, 2, 2)], Step(), device="cpu")[0]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"outcomes": i32(4), "limit": f32(1)}, "gives outcomes in another order"),
        ({"limit": i32(1), "outcomes": i32(4)}, "gives limit the type int"),
        ({"limit": f32([[1]]), "outcomes": i32(4)}, r"gives limit the type float\[1\]"),
        ({"bound": f32(1), "outcomes": i32(4)}, "bound"),
    ],
)
def test_a_field_that_differs_from_its_member_does_not_compile(fields, cause):
    """Each of these rows has the right size. It fails even after the right one has been laid out."""
    assert compared(limit=f32(1), outcomes=i32(4)).flatten().tolist() == [0, 0, 1, 1]
    with pytest.raises(gpuload.SetupError, match=cause):
        compared(**fields)
