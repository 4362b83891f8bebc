"""Two real processes under torchrun, on seven scans."""

import json
from itertools import chain

import pytest

import gpuload
from gpuload.loader.sharding import list_fingerprint
from tests.launching import run_script
from tests.support import write_scans

ALL = list(range(7))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "files.json").write_text(json.dumps(write_scans(folder, 7)))
    run_script("tests/loader/ranks_script.py", folder, ranks=2)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def flat(batches):
    return list(chain.from_iterable(batches))


@pytest.mark.parametrize("way", ["sharded", "sampled", "sampler replaced"])
def test_every_epoch_covers_all_samples_in_equal_counts(ranks, way):
    for first, second in zip(ranks[0][way], ranks[1][way], strict=True):
        assert list(map(len, first)) == list(map(len, second)) == [2, 2]
        assert sorted(set(flat(first + second))) == ALL


@pytest.mark.parametrize("way", ["sharded", "sampler replaced"])
def test_a_shard_is_fixed_so_the_caches_add_up(ranks, way):
    for seen in ranks:
        assert len({frozenset(flat(epoch)) for epoch in seen[way]}) == 1
    assert sum(seen["decoded"] for seen in ranks) == len(ALL)
    assert any(len({tuple(flat(epoch)) for epoch in seen[way]}) > 1 for seen in ranks)


def test_a_distributed_sampler_is_followed_exactly(ranks):
    for seen in ranks:
        assert flat(seen["sampled"][-1]) == seen["sampler's last"]


def test_ranks_draw_differently_from_one_seed(ranks):
    assert len(ranks[0]["draws"]) == len(ranks[1]["draws"]) == 7
    assert all(first != second for first, second in zip(ranks[0]["draws"], ranks[1]["draws"], strict=True))


def test_validation_on_one_rank_and_on_exact_shares(ranks):
    assert list(map(flat, ranks[0]["validated alone"])) == [ALL, [0, 2, 4, 6]]
    assert sorted(flat(ranks[0]["exact"] + ranks[1]["exact"])) == ALL


def test_any_dataset_can_be_sharded(ranks):
    assert [flat(seen["foreign"]) for seen in ranks] == [[0, 2, 4, 6], [1, 3, 5, 0]]


def test_lists_that_were_already_split_are_refused(ranks):
    assert all("already split by rank" in seen["split twice"] for seen in ranks)


def test_a_shared_folder_decodes_each_file_about_once(ranks):
    assert 7 <= sum(seen["decoded for the disk"] for seen in ranks) <= 9


def test_copies_of_a_list_in_other_folders_count_as_one_list(tmp_path):
    lists = []
    for node in "ab":
        (tmp_path / node).mkdir()
        lists.append(write_scans(tmp_path / node, 2))
    prints = [list_fingerprint(gpuload.Dataset(files)) for files in (*lists, lists[0][::-1])]
    assert prints[0] == prints[1] != prints[2]
