import numpy as np
import pytest
from scipy import stats

from gpuload.core.draws import Draws, derive
from gpuload.core.memory import ram
from gpuload.core.sizes import Budget
from gpuload.core.threads import shared_map


@pytest.mark.parametrize(
    ("size", "amount"),
    [
        (0, 0),
        (1e9, 10**9),
        ("8GB", 8 * 10**9),
        ("512MiB", 2**29),
        (" 1.5 gb ", 15 * 10**8),
        ("2G", 2 * 10**9),
        ("40%", 400),
    ],
)
def test_budgets_as_people_type_them(size, amount):
    assert Budget.parse(size, "budget").of(1000) == amount


@pytest.mark.parametrize("size", [-1, 0.5, True, float("inf"), "", "GB", "8 gigs", "1,5GB", "120%", None])
def test_a_budget_that_is_unclear_is_refused(size):
    with pytest.raises(ValueError, match="vram_budget must be"):
        Budget.parse(size, "vram_budget")


def test_draws_are_uniform_and_independent_across_rows_names_and_steps():
    keys = derive(0, np.arange(20_000))
    rows = np.concatenate([Draws(keys, step).uniform(name, count=2) for step in ((0,), (1,), (0, 1)) for name in "ab"])
    rows = np.concatenate([rows, np.roll(rows[:1], 1)])
    assert min(stats.kstest(row, "uniform").pvalue for row in rows) > 1e-4
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / np.sqrt(len(keys))


def test_integers_reach_both_ends_and_a_weight_of_zero_is_never_drawn():
    draws = Draws(derive(1, np.arange(5000)), (0,))
    assert set(draws.integers("n", -1, 2)[0]) == {-1, 0, 1, 2}
    counts = np.bincount(draws.choice("c", np.array([[0.0], [1], [0], [3], [0]])), minlength=5)
    assert not counts[::2].any() and stats.binomtest(counts[1], 5000, 0.25).pvalue > 1e-4


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/task", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_cgroup_limit_above_the_process_counts(tmp_path, membership, folder, names):
    (tmp_path / folder / "task").mkdir(parents=True)
    for path, text in (
        (names[0], 9000),
        (names[1], 7000),
        ("memory.stat", f"{names[2]} 500"),
        (f"task/{names[0]}", "max"),
    ):
        (tmp_path / folder / path).write_text(f"{text}\n")
    (tmp_path / "membership").write_text(membership)
    assert ram(tmp_path, tmp_path / "membership") == (9000, 2500)


def test_shared_map_keeps_the_order_and_passes_errors_on():
    assert shared_map(lambda x: shared_map(abs, [x, -x], 2), range(50), 4) == [[x, x] for x in range(50)]
    with pytest.raises(ZeroDivisionError):
        shared_map(lambda x: 1 / x, [3, 2, 1, 0], 4)
