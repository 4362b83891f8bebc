import pytest

from gpuload.backend.grids import launch_shape

SHAPES = [
    (1, 1, 1),
    (96, 96, 96),
    (1, 64, 64),
    (1, 1, 10**6),
    (600, 512, 3),
    (1, 70_000, 1),
    (9, 1, 600),
    (10**5, 2, 9),
]


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_grid_covers_its_extent(shape, tiled):
    (tiles, planes), (along_z, along_y, along_x), _ = launch_shape("sweep", *shape, tiled)
    across = -(-shape[2] // (4 * along_z))
    assert tiles % across == 0 and tiles // across * along_y >= shape[1] and planes * along_x >= shape[0]
    assert along_x * along_y * along_z <= 256 and along_x <= 64 and planes <= 65535


def test_a_plain_copy_takes_whole_lines():
    assert launch_shape("sweep", 96, 96, 96, False).block == (24, 8, 1)


def test_a_first_axis_too_long_for_a_grid_is_refused():
    with pytest.raises(ValueError, match="first of three axes"):
        launch_shape("sweep", 300_000, 2, 2)


@pytest.mark.parametrize("z", [1, 96, 257, 600, 10**6, 2**30])
def test_the_factor_and_the_shift_divide_any_block_number(z):
    pieces, factor, shift = launch_shape("sweep", 1, 9, z, False).numbers
    last = (2**31 - 1) // pieces * pieces
    assert factor < 2**32
    assert all(n * factor >> shift == n // pieces for n in (0, pieces - 1, pieces, last - 1, last, 2**31 - 1))
