import monai.transforms as M
import pytest
from hypothesis import example, given

from gpuload import transforms as T
from tests.support import assert_same, draws, numpy, volume
from tests.transforms.values import assert_replayed, assert_uniform, images, parameters, seeds


def assert_as_monais_field(image, device, degree, coeff_range, seed):
    def replay(coefficients):
        theirs = M.RandBiasField(degree, prob=1)
        theirs.randomize(image.shape[1:])
        assert len(theirs._coeff) == len(coefficients)
        theirs._coeff = coefficients
        return theirs(image, randomize=False)

    assert_replayed(T.RandBiasField(degree, coeff_range, prob=0.6), image, device, replay, seed)


@given(images(), seeds)
@example(volume((1, 2, 270, 3)), 0)
@example(volume((1, 3, 270)), 0)
def test_rand_bias_field(device, image, seed):
    assert_as_monais_field(image, device, 3, (-0.1, 0.2), seed)


def test_a_high_degree(device):
    assert_as_monais_field(volume((2, 13, 11, 17)), device, 10, (0.0, 0.01), 0)


def test_a_field_turns_with_its_image(device):
    image, field = volume((1, 5, 6, 7)), T.RandBiasField(prob=1)
    turned = draws(T.Compose([field, T.Transpose((0, 3, 1, 2)), T.Flip(2)]), image, device, 2)
    assert_same(turned, numpy(draws(T.Compose([field]), image, device, 2)).transpose(0, 1, 4, 2, 3)[..., ::-1])


def test_coefficients_are_uniform():
    share, coefficients = parameters(T.RandBiasField(coeff_range=(-0.1, 0.3), prob=0.3), "coefficients")
    assert share == pytest.approx(0.3, abs=0.04)
    assert_uniform(coefficients, -0.1, 0.3)
