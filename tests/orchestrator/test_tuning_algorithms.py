"""ASHA's decisions and Optuna's draws, apart from any training."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.store.studies import Dimension, RungScore, StudyRecord
from orchestrator.tuning.algorithms import asha_continues, optuna_draw, rungs_for


def record(higher_wins=True, epochs=9, **dimensions):
    """Return the stored record of a study over these hyperparameters."""
    return StudyRecord("", "score", higher_wins, list(dimensions), dimensions, 0, rungs_for(epochs))


@given(st.lists(st.integers(0, 9), min_size=2, max_size=12), st.booleans(), st.integers(2, 100))
def test_asha_keeps_the_best_so_far_and_stops_the_worst(values, higher_wins, epochs):
    search, sign = record(higher_wins, epochs), 1 if higher_wins else -1
    for rung in search.rungs:
        goes_on = asha_continues(search, [RungScore(n, rung, sign * value) for n, value in enumerate(values)])
        assert goes_on or values[-1] < max(values)
        assert not goes_on or values[-1] >= min(values[:-1])


def test_optuna_draws_within_the_space_repeatably_and_follows_the_scores():
    space = {
        "lr": Dimension(1e-5, 1, log=True),
        "n": Dimension(1, 3, whole=True),
        "c": Dimension(0, 1, False, True, True),
    }
    search, drawn, scores = record(**space), [], []
    for _ in range(30):
        drawn.append(optuna_draw(search, drawn, scores))
        scores.append(-abs(math.log10(drawn[-1]["lr"]) + 4) if drawn[-1]["lr"] < 0.1 else math.nan)
    assert optuna_draw(search, drawn[:20], scores[:20]) == drawn[20] == json.loads(json.dumps(drawn[20]))
    assert {point["n"] for point in drawn} == {1, 2, 3}
    assert {point["c"] for point in drawn} == {0, 1}
    assert all(1e-5 <= point["lr"] <= 1 and float(f"{point['lr']:.3g}") == point["lr"] for point in drawn)
    assert sum(point["lr"] < 1e-3 for point in drawn[10:]) >= 15  # 8 by chance


@pytest.mark.parametrize("seed", range(3))
def test_the_first_draws_spread_over_the_range(seed):
    search, drawn = replace(record(lr=Dimension(1e-5, 1e-1, log=True)), seed=seed), []
    for _ in range(4):
        drawn.append(optuna_draw(search, drawn, [0.0] * len(drawn)))
    assert sorted(math.floor(math.log10(point["lr"])) for point in drawn) == [-5, -4, -3, -2]
