import pytest
from hypothesis import given
from hypothesis import strategies as st

from clbench.errors import InputError
from clbench.protocol.search import trial_settings


def test_a_grid_is_every_combination():
    trials = trial_settings({"a": "1, 2", "b": ["x", "y"]}, "grid", 4, 0)
    assert [(trial["a"], trial["b"]) for trial in trials] == [("1", "x"), ("1", "y"), ("2", "x"), ("2", "y")]


@given(st.integers(1, 30), st.integers(0, 1000))
def test_a_random_search_keeps_its_budget_its_bounds_and_its_seed(budget, seed):
    search = {"lr": "1e-4:1:log", "epochs": "1:9"}
    trials = trial_settings(search, "random", budget, seed, frozenset({"epochs"}))
    assert trials == trial_settings(search, "random", budget, seed, frozenset({"epochs"}))
    assert len({tuple(trial.values()) for trial in trials}) == len(trials) == budget
    assert all(1e-4 <= trial["lr"] <= 1 and trial["epochs"] in range(1, 10) for trial in trials)


def test_a_log_interval_is_uniform_in_the_exponent():
    rates = [trial["lr"] for trial in trial_settings({"lr": "1e-4:1:log"}, "random", 200, 0)]
    assert sum(rate < 1e-2 for rate in rates) == pytest.approx(100, abs=25)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("1,2,3", "3 points"),
        ("1:2", "interval"),
        ("2:1", "LOW below"),
        ("0:1:log", "above 0"),
        ("a:b", "Cannot read"),
    ],
)
def test_bad_searches(choices, message):
    with pytest.raises(InputError, match=message):
        trial_settings({"lr": choices}, "grid", 2, 0)
