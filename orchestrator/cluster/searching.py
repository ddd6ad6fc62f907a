"""Tune's ASHA scheduler and its Optuna searcher, each rebuilt from what the store holds.

Tune would keep their state in pickles, and would rank all of a sweep's trials together. Here each dataset x model x
strategy has its own, and a search that is resumed decides as if it had never been stopped.
"""

import math
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from orchestrator.store.searches import REDUCTION, Dimension, Point, RungScore, SearchRecord

SPREAD_DRAWS = 6  # the scores that it takes before Optuna begins to follow the scores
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


def _suggestions(search: SearchRecord, known: list[tuple[Point, float]], turn: int) -> Iterator[Point]:
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    dimensions, worst = search.dimensions, -math.inf if search.higher_wins else math.inf
    sampler: optuna.samplers.BaseSampler
    is_early = len(known) < SPREAD_DRAWS or all(math.isnan(score) for _, score in known)
    if is_early:
        # Sobol's sequence spreads a few draws evenly, where random ones can bunch. It takes its space from a point.
        sampler = optuna.samplers.QMCSampler(scramble=True, seed=search.seed, warn_independent_sampling=False)
        known = [({key: each.low for key, each in dimensions.items()}, 0.0)]
    else:
        sampler = optuna.samplers.TPESampler(seed=(search.seed * 1_000_003 + turn) % 2**32, n_startup_trials=0)
    space = OptunaSearch.convert_search_space({key: _domain(each) for key, each in dimensions.items()})
    searcher = OptunaSearch(space, "score", "max" if search.higher_wins else "min", sampler=sampler)
    for point, score in known:
        typed = {key: int(value) if dimensions[key].whole else value for key, value in point.items()}
        searcher.add_evaluated_point(typed, worst if math.isnan(score) else score)
    for number in range(turn * is_early + DRAW_TRIES):
        suggested = searcher.suggest(str(number)) or {}
        if not is_early or number >= turn:
            yield {key: _rounded(suggested[key], each) for key, each in dimensions.items()}


def optuna_draw(search: SearchRecord, drawn: list[Point], scores: list[float | None]) -> Point:
    """The next candidate. The first few depend on the seed alone, so every strategy is tried with the same ones."""
    known = [(point, score) for point, score in zip(drawn, scores, strict=True) if score is not None]
    with warnings.catch_warnings(action="ignore"):
        return (
            next((point for point in _suggestions(search, known, len(drawn)) if point not in drawn), None) or drawn[-1]
        )
