"""The verdicts of the benchmarks' closing table, which published figures rest on."""

from benchmarks.scoreboard import AtMost, Beats, Either, NearLimit, Row, Scoreboard


def test_targets_are_judged_against_the_peers_best_setting():
    row = Row("crop", "ms", (Beats("MONAI", 5), Beats("MONAI", 6), NearLimit(1.5), AtMost(2), Beats("DALI", 1)))
    scoreboard = Scoreboard()
    for contender, value in {"gpuload": 2, "MONAI: workers": 50, "MONAI: on GPU": 10, "limit: copy": 1}.items():
        scoreboard.record(row, contender, value)
    (result,) = scoreboard.results()
    assert result["ratios"] == {"MONAI": 5, "limit": 2}
    assert list(result["targets"].values()) == [True, False, False, True, None]


def test_a_row_without_gpuload_meets_nothing():
    scoreboard = Scoreboard()
    scoreboard.record(Row("crop", "ms", (Beats("MONAI", 5),)), "MONAI", 10)
    assert scoreboard.results()[0]["targets"] == {">= 5x MONAI": None}


def test_one_of_two_targets_is_enough():
    either = Either(Beats("MONAI", 10), NearLimit(1.3))
    figures = [{"MONAI": 10}, {"MONAI": 5, "limit": 0.9}, {"MONAI": 5, "limit": 0.5}, {"MONAI": 5}]
    assert [either.judge(1, others) for others in figures] == [True, True, False, None]
