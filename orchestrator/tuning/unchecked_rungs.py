"""Finds the candidates that release 0.1.0 may have stopped in favour of a model that always answered one class.

That release logged scores at rungs without checking for such models, so its scores have no merit. The model of that
moment is gone. It is therefore judged by what is left: its accuracy at the rung, and its answers at the end. That takes
the holdout's labels, which is why this is done in planning and not when the log is loaded.
"""

from collections.abc import Callable

from orchestrator.store.studies import RungScore, StudyLog
from tasks.core.values import Curve
from tasks.evaluations.merit import NEARLY_ALWAYS


def doubtful_stops(
    log: StudyLog, higher_wins: bool, flawed: set[int], curve_of: Callable[[int], Curve], largest_class: float
) -> set[int]:
    """Return the tuning candidates that were stopped behind a rival which may have predicted only one class.

    Args:
        log: The study's log.
        higher_wins: Whether a higher score is better.
        flawed: The candidates that were found, once they had finished, to favour one class.
        curve_of: Returns the training curve of a candidate that was not stopped.
        largest_class: The commonest class's share of the images on which candidates are scored.
    """
    sign = 1 if higher_wins else -1
    doubtful = set()
    suspects: list[RungScore] = []
    for score in log.scores:
        if score.merit is not None:
            continue
        stop = log.stops.get(score.candidate)
        was_stopped_here = stop is not None and not stop.diverged and stop.epochs == score.epoch
        rivals = [suspect for suspect in suspects if suspect.epoch == score.epoch]
        if was_stopped_here and any(sign * rival.score > sign * score.score for rival in rivals):
            doubtful.add(score.candidate)
        curve = stop.curve if stop else curve_of(score.candidate)
        if score.candidate in flawed or _may_have_been_constant(score, curve, largest_class):
            suspects.append(score)
    return doubtful


def _may_have_been_constant(score: RungScore, curve: Curve, largest_class: float) -> bool:
    """Return whether a tuning candidate may have been predicting only one class at the epoch when it was scored.

    That is so if its clean accuracy at that epoch is unknown, or is little better than `largest_class`, the commonest
    class's share of the images.
    """
    epochs = [point for point in curve if point["phase"] == "masked" and point["epoch"] % 1 == 0]
    accuracy = epochs[score.epoch - 1].get("clean_accuracy") if len(epochs) >= score.epoch else None
    return accuracy is None or accuracy <= largest_class + (1 - NEARLY_ALWAYS) * (1 - largest_class)
