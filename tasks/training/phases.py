"""The phases of a training: epochs without masks, a one-off search for masks, and epochs with masks."""

from dataclasses import dataclass

from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe

UNMASKED = "unmasked"
SEARCH = "search"
MASKED = "masked"
_TRAINING_COST = 3  # of training on one view: a forward pass, and a backward pass that counts as two


@dataclass(frozen=True)
class Phase:
    """One part of a training: its epochs without masks, its one-off search for masks, or its epochs with masks.

    Each part that updates the weights has its own optimiser and learning-rate schedule.
    """

    name: str
    """`UNMASKED`, `SEARCH` or `MASKED`."""
    epochs: int
    cost: float
    """Forward passes per image in each epoch, with a backward pass counted as two."""


def phases(recipe: Recipe, strategy: Strategy, image: Size, patch: Size, unit: MaskUnit = PIXELS) -> list[Phase]:
    """Return a training's phases in order: any epochs without masks, any one-off search, and the epochs with masks.

    With `search: frozen`, every image's masks are searched for once, in a phase of their own. Otherwise they are chosen
    anew in every epoch with masks.
    """
    search_cost = strategy.views_searched(image, patch, unit)
    masked_cost = _TRAINING_COST * strategy.views
    found = []
    if recipe.unmasked_epochs:
        found.append(Phase(UNMASKED, recipe.unmasked_epochs, _TRAINING_COST))
    if strategy.searches and recipe.search == "frozen":
        found.append(Phase(SEARCH, 1, search_cost))
    else:
        masked_cost += search_cost
    found.append(Phase(MASKED, recipe.epochs, masked_cost))
    return found
