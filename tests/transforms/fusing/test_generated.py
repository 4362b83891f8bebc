"""Generated functions, run as kernels, against the same functions in eager torch and NumPy."""

import random
import time

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gpuload
from tests.support import numpy

NUMBERS = st.sampled_from(["0", "1", "2", "3", "0.5", "-1.25", "gain"])
# These are exact on multiples of a quarter, so a comparison or a cast after them cannot go either way.
UNARY = [
    "({} * {n})", "({} + {n})", "({n} - {})", "({} / 4)", "abs({} * 1)", "({} * 1).clamp({n}, 3)", "({} > {n})",
    "({} == {n})", "({} <= {n})", "{}.float()", "{}.long()", "{}.double()", "{}.to(torch.int16)", "{}.bool()",
    "({} * 0.5).floor()", "({} * 0.5).round()", "({} * 1.5).ceil()", "({} * 1).sign()", "({} * 1 % 3)",
    "({} * 1 // 2)", "({} * 1) ** 2", "{}[:1]", "{}[-1][None]", "{}.flip(0)", "{}.sum(0, keepdim=True)",
    "{}.amax(0, keepdim=True)", "({} * 1).argmax(0, keepdim=True)", "({} * 1 - ({} * 1).min())",
    "({} == {}.amax((1, 2), keepdim=True))", "torch.logical_not({})", "assigned({}, {n})", "torch.zeros_like({})",
    "torch.from_numpy(np.clip(({} * 1.0).numpy(), -1, {n}))", "torch.from_numpy(np.where({}.numpy() > 1, 2, -1))",
]  # fmt: skip
BINARY = [
    "({} * 1 + {})", "({} * 1 - {} * 1)", "({} * {})", "torch.maximum({}, {})", "({} < {})", "torch.logical_or({}, {})",
    "torch.where({} > 0, {}, 2)", "torch.stack([{}[0], {}[-1]])", "torch.cat([{}[:1], {}[:1]])",
]  # fmt: skip
# These round, so they come last.
SMOOTH = [
    "{}", "torch.sigmoid({} * 0.1)", "torch.log({} * 1.0)", "({} * 0.01).tanh().exp()", "({} * 1.0).sqrt()",
    "({} * 1.0 - ({} * 1.0).mean()) / ({} * 1.0).std()", "({} * 0.1).softmax(0)", "{} / ({} * 1).sum()",
    "standardised({} * 1.0)", "({} * 1.0).abs() ** 0.7", "({} * 1.0 / 0).nan_to_num(5, 6, 7)",
]  # fmt: skip
IMPURE = [
    "torch.rand(())", "torch.randn_like(x * 1.0)", "random.random()", "random.uniform(0, 1)", "random.randint(1, 5)",
    "np.random.rand()", "generator.normal()", "(calls.append(1) or 1)", "time.time()", "counter.add_(1)",
    "(1 if x.max() > 0 else 2)", "int(hasattr(x, 'affine'))", "next(numbers)",
]  # fmt: skip


def assigned(image, value):
    image = image * 1.0
    image[image > 1] = value
    image[0][image[-1] < 0] += 2
    return image


def standardised(image):
    mask = image != 1
    image[mask] = (image[mask] - image[mask].mean()) / (image[mask].std() + 1)
    return image


def _around(inner):
    return st.builds(lambda form, x, n: form.format(x, x, n=n), st.sampled_from(UNARY), inner, NUMBERS) | st.builds(
        str.format, st.sampled_from(BINARY), inner, inner
    )


LEAVES = st.sampled_from(["x", "y"])
EXACT = _around(_around(_around(LEAVES) | LEAVES))
EXPRESSIONS = st.builds(lambda form, x: form.format(x, x, x), st.sampled_from(SMOOTH), EXACT)


def function_of(expressions):
    names = globals() | {"gain": 1.5, "calls": [], "counter": torch.zeros(()), "numbers": iter(range(99))}
    names |= {"generator": np.random.default_rng(0), "random": random, "time": time}
    del names["__name__"]  # these are not the module's globals
    results = ", ".join(f"'result {place}': {text}" for place, text in enumerate(expressions))
    exec(f"def function(item):\n    x, y = item['x'], item['y']\n    return {{{results}}}", names)
    return names["function"], names


def samples(dtype):
    """They differ in size, so the first one's translation has to serve the others."""
    rng = np.random.default_rng(0)
    return [
        {
            "x": torch.from_numpy(rng.integers(-12, 13, (2, *size)) / 4).to(dtype),
            "y": torch.from_numpy(rng.integers(0, 4, (1, *size), np.uint8)),
        }
        for size in ((5, 6), (7, 7), (3, 300))
    ]


def assert_fused_and_equal(expressions, dtype, device):
    function, data = function_of(expressions)[0], samples(dtype)
    try:
        expected = [function(item) for item in data]
    except (RuntimeError, NotImplementedError):  # torch has no such operation for these types
        assume(False)
    # The results may hold NaN, which only a cache refuses.
    dataset = gpuload.Dataset(data, [gpuload.transforms.RandIdentity(), function], device=device)
    for ours, theirs in zip(dataset, expected, strict=True):
        for text, key in zip(expressions, theirs, strict=True):
            assert (ours[key].shape, ours[key].dtype) == (theirs[key].shape, theirs[key].dtype), text
            np.testing.assert_allclose(numpy(ours[key]), numpy(theirs[key]), rtol=1e-5, atol=1e-5, err_msg=text)
    assert dataset.plan.fallbacks == [], expressions


@settings(max_examples=8)
@given(st.lists(EXPRESSIONS, min_size=3, max_size=3), st.sampled_from([torch.float32, torch.int16, torch.float64]))
def test_generated_functions_are_fused_and_equal_torch(expressions, dtype):
    assert_fused_and_equal(expressions, dtype, "cpu")


@pytest.mark.parametrize("impure", IMPURE)
@settings(max_examples=2)
@given(expression=EXACT)
def test_an_impure_part_is_refused_and_has_no_effect_yet(impure, expression):
    function, names = function_of([f"{expression} * 1.0 + {impure}"])
    before = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    [fallback] = gpuload.Dataset(samples(torch.float32), function, device="cpu").plan.fallbacks
    assert fallback.startswith("function: your own step, called once for each sample: it ")
    assert before == (random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
    assert (names["calls"], names["counter"], next(names["numbers"])) == ([], 0, 0)
