"""Finds the stops in a search's log that may rest on a model which always answered one class.

A score at a rung has no merit if it was logged before candidates were checked for that. The model of that moment is
gone, so it is judged by what is left: its accuracy at the rung, and its answers at the end.
"""

from collections.abc import Callable

from orchestrator.store.searches import RungScore, SearchLog
from tasks.core.values import Curve
from tasks.evaluations.merit import NEARLY_ALWAYS


def _may_have_been_constant(score: RungScore, curve: Curve, largest_class: float) -> bool:
    """Whether its accuracy without masks was one that a nearly constant model can reach."""
    epochs = [point for point in curve if point["phase"] == "masked" and point["epoch"] % 1 == 0]
    accuracy = epochs[score.epoch - 1].get("clean_accuracy") if len(epochs) >= score.epoch else None
    return accuracy is None or accuracy <= largest_class + (1 - NEARLY_ALWAYS) * (1 - largest_class)


def doubtful_stops(
    log: SearchLog, higher_wins: bool, flawed: set[int], curve_of: Callable[[int], Curve], largest_class: float
) -> set[int]:
    """The candidates that were stopped behind a rival which may have been constant.

    `flawed` holds the candidates that ended with a flaw, and `largest_class` is that class's share of the images.
    """
    doubtful, suspects, sign = set(), list[RungScore](), 1 if higher_wins else -1
    for score in (score for score in log.scores if score.merit is None):
        stop = log.stops.get(score.candidate)
        ahead = [one for one in suspects if one.epoch == score.epoch and sign * one.score > sign * score.score]
        if ahead and stop and not stop.diverged and stop.epochs == score.epoch:
            doubtful.add(score.candidate)
        curve = stop.curve if stop else curve_of(score.candidate)
        if score.candidate in flawed or _may_have_been_constant(score, curve, largest_class):
            suspects.append(score)
    return doubtful
