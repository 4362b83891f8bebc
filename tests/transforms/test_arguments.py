import inspect

import monai.transforms as M
import numpy as np
import pytest

from gpuload import transforms as T

NAMES = [name for name in (*T.intensity.__all__, *T.utility.__all__) if hasattr(M, name)]
OWN_DEFAULTS = {"select_fn", "inv_func"}  # MONAI's are functions of its own


@pytest.mark.parametrize("name", [*NAMES, "Compose", "OneOf", "SomeOf", "RandomOrder"])
def test_names_order_and_defaults_are_monais(name):
    ours, theirs = (
        [
            p
            for p in inspect.signature(call).parameters.values()
            if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "self"
        ]
        for call in (getattr(T, name), getattr(M, name).__init__)
    )
    assert [p.name for p in ours] == [p.name for p in theirs]
    for own, monais in zip(ours, theirs, strict=True):
        if monais.default is not monais.empty and own.name not in {"keys", *OWN_DEFAULTS}:
            assert own.default == monais.default, own.name


@pytest.mark.parametrize(
    ("name", "named", "problem"),
    [
        ("AdjustContrast", {"gamma": -1}, "gamma"),
        ("AsDiscrete", {"to_onehot": True}, "to_onehot"),
        ("AsDiscrete", {"dim": 1}, "only dim=0"),
        ("CastToType", {"dtype": "complex64"}, "dtype must be one of"),
        ("ClipIntensityPercentiles", {"lower": 60, "upper": 40}, "lies above"),
        ("ClipIntensityPercentiles", {"lower": None, "upper": None}, "both be None"),
        ("ConcatItemsd", {"keys": "a"}, "name"),
        ("CopyItemsd", {"keys": ["a", "b"], "names": "c"}, "2 different"),
        ("GaussianSmooth", {"sigma": (1, np.nan)}, "sigma"),
        ("GaussianSmooth", {"approx": "box"}, "'erf', 'sampled', 'scalespace'"),
        ("HistogramNormalize", {"num_bins": 5000}, "up to 4096"),
        ("Lambda", {"func": abs, "inv_func": abs}, "only inv_func=None"),
        ("LoadNifti", {"as_closest_canonical": True}, "Orientation"),
        ("MapLabelValue", {"orig_labels": [1, 2], "target_labels": [1]}, "2 entries"),
        ("MaskIntensityd", {"keys": "a"}, "mask_data or mask_key"),
        ("NormalizeIntensity", {"subtrahend": np.zeros((1, 4, 4))}, "one for each channel"),
        ("RandAdjustContrast", {"gamma": 0.3}, "above 0.5"),
        ("RandBiasField", {"degree": 0}, "degree"),
        ("RandCoarseDropout", {"holes": 3, "spatial_size": 2, "max_holes": 2}, "max_holes"),
        ("RandGaussianNoise", {"prob": 1.5}, "prob"),
        ("RandGaussianSmooth", {"sigma_x": 1.0}, "pair"),
        ("RandHistogramShift", {"num_control_points": 2}, "at least 3"),
        ("RandRicianNoise", {"std": (1, 2)}, "channel_wise=True"),
        ("ScaleIntensityRangePercentiles", {"lower": 0, "upper": 101, "b_min": 0, "b_max": 1}, "upper"),
    ],
)
def test_what_cannot_work_is_refused_when_built(name, named, problem):
    with pytest.raises(ValueError, match=problem):
        getattr(T, name)(**named)
