"""Tune's ASHA scheduler and its Optuna searcher, each rebuilt from what the store holds.

Tune would keep their state in pickles, and would rank all of a sweep's trials together. Here each dataset x model x
strategy has its own, and a search that is resumed decides as if it had never been stopped.
"""

import math
import warnings
from types import SimpleNamespace
from typing import Any

from orchestrator.store.searches import REDUCTION, Dimension, Point, RungScore, SearchRecord

RANDOM_DRAWS = 6  # before Optuna begins to follow the scores
DRAW_TRIES = 20  # for a point that has not been drawn


def asha_lets_go_on(search: SearchRecord, scores: list[RungScore]) -> bool:
    """The decision on the last of the scores."""
    from ray.tune.schedulers import ASHAScheduler

    mode, first, end = "max" if search.higher_wins else "min", search.rungs[0], 2 * search.rungs[-1]
    asha: Any = ASHAScheduler("epoch", "score", mode, max_t=end, grace_period=first, reduction_factor=REDUCTION)
    for one in scores:
        asha.on_trial_add(None, trial := SimpleNamespace(trial_id=one.candidate))
        decision = asha.on_trial_result(None, trial, {"epoch": one.epoch, "score": one.score})
    return decision == asha.CONTINUE


def _domain(dimension: Dimension) -> Any:
    from ray import tune

    low, high = dimension.low, dimension.high
    if dimension.choice:
        return tune.choice(list(range(int(high) + 1)))
    if dimension.whole:
        return (tune.lograndint if dimension.log else tune.randint)(int(low), int(high) + 1)
    return (tune.loguniform if dimension.log else tune.uniform)(low, high)


def _rounded(value: float, dimension: Dimension) -> float:
    """To three digits, so that a paper can state the very value."""
    return value if dimension.whole else min(max(float(f"{value:.3g}"), dimension.low), dimension.high)


def optuna_draw(search: SearchRecord, drawn: list[Point], scores: list[float | None]) -> Point:
    """The next candidate. The first few depend on the seed alone, so every strategy is tried with the same ones."""
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = OptunaSearch.convert_search_space({key: _domain(each) for key, each in search.dimensions.items()})
    known = [(point, score) for point, score in zip(drawn, scores, strict=True) if score is not None]
    worst = -math.inf if search.higher_wins else math.inf
    for attempt in range(DRAW_TRIES):
        seed = (search.seed * 1_000_003 + len(drawn) * DRAW_TRIES + attempt) % 2**32
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_DRAWS)
            searcher = OptunaSearch(space, "score", "max" if search.higher_wins else "min", sampler=sampler)
            for point, score in known:
                typed = {key: int(value) if search.dimensions[key].whole else value for key, value in point.items()}
                searcher.add_evaluated_point(typed, worst if math.isnan(score) else score)
            suggested = searcher.suggest("next") or {}
        if (point := {key: _rounded(suggested[key], each) for key, each in search.dimensions.items()}) not in drawn:
            break
    return point
