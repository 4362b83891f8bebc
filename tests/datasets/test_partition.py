import monai.data
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuload.datasets.partition import partition_dataset

SHUFFLES = st.fixed_dictionaries({"shuffle": st.booleans(), "seed": st.integers(0, 2**32 - 1)})


@given(st.integers(0, 60), st.lists(st.integers(1, 9) | st.floats(0.01, 1), min_size=1, max_size=5), SHUFFLES)
def test_ratios_cut_as_in_monai(count, ratios, shuffling):
    data = [f"case {index}" for index in range(count)]
    assert partition_dataset(data, ratios, **shuffling) == monai.data.partition_dataset(data, ratios, **shuffling)


@given(st.integers(1, 9), st.integers(0, 40), st.sampled_from([(False, False), (True, False), (True, True)]), SHUFFLES)
def test_partitions_are_dealt_as_in_monai(parts, extra, evenness, shuffling):
    data = list(range(100, 100 + parts + extra))
    arguments = {"num_partitions": parts, "even_divisible": evenness[0], "drop_last": evenness[1], **shuffling}
    assert partition_dataset(data, **arguments) == monai.data.partition_dataset(data, **arguments)
    assert data == list(range(100, 100 + parts + extra))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either ratios or num_partitions"),
        ({"num_partitions": 4}, "the 3 samples"),
        ({"num_partitions": 0}, "between 1"),
        ({"num_partitions": 2, "drop_last": True}, "needs even_divisible"),
        ({"ratios": [1, 1], "num_partitions": 2}, "do not go with ratios"),
        ({"ratios": [2, -1]}, "not negative"),
        ({"ratios": [0, 0]}, "not all zero"),
    ],
)
def test_arguments_that_cannot_be_obeyed_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        partition_dataset([1, 2, 3], **arguments)
