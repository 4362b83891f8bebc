import inspect

import numpy as np
import pytest

from gpuload.transforms import spatial
from tests.transforms.spatial.oracle import M, T


def positional(transform):
    listed = inspect.signature(transform).parameters.values()
    return {p.name: getattr(p.default, "value", p.default) for p in listed if p.kind == p.POSITIONAL_OR_KEYWORD}


@pytest.mark.parametrize("name", spatial.__all__)
def test_arguments_are_monais(name):
    ours, theirs = positional(getattr(T, name)), positional(getattr(M, name))
    assert list(ours) in (list(theirs), [*theirs, "allow_missing_keys"])
    for argument, default in theirs.items():
        if argument == "dtype":
            assert np.dtype(ours[argument]).name in str(default)
        elif argument.endswith("mode") and ours[argument] is None:  # left open, so that labels get nearest
            assert default in ("bilinear", "trilinear", "area")
        elif argument != "select_fn":
            assert ours[argument] == default, argument


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (lambda: T.Rotate(0.1, mode=3), "'nearest', 'bilinear'"),
        (lambda: T.Rotate((0.1, 0.2)), "1 or 3"),
        (lambda: T.Rotate((1, 2, 3), rotate_order="XyZ"), "rotate_order"),
        (lambda: T.RandAffine(padding_mode="wrap"), "'zeros', 'border'"),
        (lambda: T.Affine(0.1, affine=np.eye(4)), "either affine"),
        (lambda: T.Zoom(0), "above 0"),
        (lambda: T.Zoom(2, padding_mode="median"), "'edge'"),
        (lambda: T.Zoom(2, value=3), "padding_mode='constant'"),
        (lambda: T.RandZoom(min_zoom=(0.9, 0.9)), "differ in length"),
        (lambda: T.Resize((4, 4), align_corners=True), "linear or cubic"),
        (lambda: T.Resize((4, 4), "longest"), "whole numbers"),
        (lambda: T.Resize((4, 4), anti_aliasing_sigma=1), "anti_aliasing=True"),
        (lambda: T.Rand3DElastic(5, (1, 2)), "pair"),
        (lambda: T.Rand2DElastic(0.5, (1, 2)), "at least 1"),
        (lambda: T.Transpose((0, 1, 1)), "each axis once"),
        (lambda: T.SpatialCrop(roi_center=(1, 1)), "roi_size"),
        (lambda: T.SpatialCrop(roi_slices=[slice(0, 4, 2)]), "step of 1"),
        (lambda: T.RandSpatialCropSamples(4, 0), "at least 1"),
        (lambda: T.RandCropByLabelClasses(4, ratios=(0, 0)), "not all 0"),
        (lambda: T.FgBgToIndicesd("label", output_shape=(4, 4)), "output_shape=None"),
        (lambda: T.Spacing(1, recompute_affine=True), "recompute_affine=False"),
    ],
)
def test_what_would_not_work_is_refused_when_built(build, names):
    with pytest.raises(ValueError, match=names):
        build()
