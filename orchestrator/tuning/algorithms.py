"""Ray Tune's ASHA scheduler and its Optuna searcher, rebuilt from a study's log for each decision.

Left to itself, Tune would keep their state in pickles, and would rank all of a sweep's trials together. Rebuilding
them gives each study its own, and lets a resumed study decide as if it had never been interrupted.
"""

import math
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from orchestrator.store.studies import Dimension, Point, RungScore, StudyRecord

REDUCTION = 3  # at each rung, ASHA lets one candidate in this many continue, for this many times the epochs
SPREAD_DRAWS = 6  # until this many candidates have scores, draws are spread evenly and ignore the scores
DRAW_TRIES = 20  # attempts to draw a point that has not been drawn before


def rungs_for(epochs: int) -> list[int]:
    """Return the epochs after which candidates are compared: about a ninth and a third of the way through training."""
    first = max(epochs // REDUCTION**2, 1)
    return [rung for rung in (first, first * REDUCTION) if 2 * rung <= epochs]


def asha_continues(study: StudyRecord, scores: list[RungScore]) -> bool:
    """Replay tuning scores through the ASHA early-stopping rule, and return whether the last candidate continues."""
    from ray.tune.schedulers import ASHAScheduler

    asha: Any = ASHAScheduler(
        time_attr="epoch",
        metric="score",
        mode=_mode(study),
        max_t=2 * study.rungs[-1],
        grace_period=study.rungs[0],
        reduction_factor=REDUCTION,
    )
    for score in scores:
        trial = SimpleNamespace(trial_id=score.candidate)
        asha.on_trial_add(None, trial)
        decision = asha.on_trial_result(None, trial, {"epoch": score.epoch, "score": score.score})
    return decision == asha.CONTINUE


def optuna_draw(study: StudyRecord, drawn: list[Point], scores: list[float | None]) -> Point:
    """Ask Optuna for the hyperparameters of the next candidate, given those drawn so far and their scores.

    A score is None while its candidate is still running. It is NaN for a disqualified candidate, such as one that
    diverged or always predicts one class. The first few draws depend on the seed alone, so every strategy of a sweep is
    tried with the same ones.
    """
    scored = [(point, score) for point, score in zip(drawn, scores, strict=True) if score is not None]
    with warnings.catch_warnings(action="ignore"):
        for point in _suggestions(study, scored, turn=len(drawn)):
            if point not in drawn:
                return point
    return drawn[-1]  # the space is used up; planning counts a repeated point once


def _suggestions(study: StudyRecord, scored: list[tuple[Point, float]], turn: int) -> Iterator[Point]:
    """Yield several of Optuna's suggestions for the next candidate's hyperparameters, so that repeats can be skipped.

    `scored` pairs earlier candidates' hyperparameters with their scores. `turn` is the number of candidates so far.
    """
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    dimensions = study.dimensions
    sampler: optuna.samplers.BaseSampler
    if len(scored) < SPREAD_DRAWS or all(math.isnan(score) for _, score in scored):
        # Sobol's sequence spreads a few draws evenly, where random ones can bunch. It learns its space from one point.
        sampler = optuna.samplers.QMCSampler(scramble=True, seed=study.seed, warn_independent_sampling=False)
        scored = [({key: dimension.low for key, dimension in dimensions.items()}, 0.0)]
        already_used = turn
    else:
        sampler = optuna.samplers.TPESampler(seed=(study.seed * 1_000_003 + turn) % 2**32, n_startup_trials=0)
        already_used = 0

    space = OptunaSearch.convert_search_space({key: _tune_domain(dimension) for key, dimension in dimensions.items()})
    searcher = OptunaSearch(space, "score", _mode(study), sampler=sampler)
    worst = -math.inf if study.higher_wins else math.inf
    for point, score in scored:
        typed = {key: int(value) if dimensions[key].whole else value for key, value in point.items()}
        searcher.add_evaluated_point(typed, worst if math.isnan(score) else score)

    for number in range(already_used + DRAW_TRIES):
        suggested = searcher.suggest(str(number)) or {}
        if number >= already_used:
            yield {key: _rounded(suggested[key], dimension) for key, dimension in dimensions.items()}


def _mode(study: StudyRecord) -> str:
    return "max" if study.higher_wins else "min"


def _tune_domain(dimension: Dimension) -> Any:
    from ray import tune

    if dimension.choice:
        return tune.choice(list(range(int(dimension.high) + 1)))
    if dimension.whole:
        whole_numbers = tune.lograndint if dimension.log else tune.randint
        return whole_numbers(int(dimension.low), int(dimension.high) + 1)
    real_numbers = tune.loguniform if dimension.log else tune.uniform
    return real_numbers(dimension.low, dimension.high)


def _rounded(value: float, dimension: Dimension) -> float:
    """Round a sampled hyperparameter to three significant digits, so that a paper can state the exact value used."""
    if dimension.whole:
        return value
    return min(max(float(f"{value:.3g}"), dimension.low), dimension.high)
