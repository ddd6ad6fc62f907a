"""Adds up a finished training's curve into its time and its cost."""

from typing import TypedDict

from tasks.core.values import Curve
from tasks.training.base import Strategy
from tasks.training.phases import MASKED, TRAINING_COST, UNMASKED, cost_of_views, search_pass_cost


class TrainingSummary(TypedDict):
    """The totals of a finished training that are stored with its weights."""

    seconds: float
    search_passes: float
    """The mean number of forward passes that the mask search took, per image and masked epoch."""
    passes: float
    """All the forward passes of every phase, with a backward pass counted as two."""
    skipped: int
    """The number of training images that could not be read."""


def summarise(curve: Curve, strategy: Strategy, skipped: int) -> TrainingSummary:
    """Return the totals of a training with this curve, in which `skipped` images could not be read."""
    masked, unmasked = (
        sum(point["images"] for point in curve if point["phase"] == name) for name in (MASKED, UNMASKED)
    )
    searched = sum(point["search_passes"] * point["images"] for point in curve)
    return TrainingSummary(
        seconds=sum(point["seconds"] for point in curve),
        search_passes=searched / masked,
        passes=searched * search_pass_cost(strategy) + masked * cost_of_views(strategy) + unmasked * TRAINING_COST,
        skipped=skipped,
    )
