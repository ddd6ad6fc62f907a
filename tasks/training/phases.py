"""The phases of a training: epochs without masks, a one-off search for masks, and epochs with masks."""

import math
from dataclasses import dataclass

from tasks.core.errors import InputError
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe

UNMASKED = "unmasked"
SEARCH = "search"
MASKED = "masked"
TRAINING_COST = 3  # of training on one view: a forward pass, and a backward pass that counts as two


@dataclass(frozen=True)
class Phase:
    """One part of a training: its epochs without masks, its one-off search for masks, or its epochs with masks.

    Each part that updates the weights has its own optimiser and learning-rate schedule.
    """

    name: str
    """`UNMASKED`, `SEARCH` or `MASKED`."""
    cost: float
    """Forward passes per image in each epoch, with a backward pass counted as two."""
    epochs: float
    """With a budget of passes, the last epoch with masks may be cut short."""
    steps: int
    """The number of batches."""


def search_pass_cost(strategy: Strategy) -> int:
    """Return what one view of a strategy's search costs, in forward passes."""
    return TRAINING_COST if strategy.searches_with_gradients else 1


def cost_of_views(strategy: Strategy) -> int:
    """Return what it costs, in forward passes, to train on the views that a strategy gives one image."""
    return TRAINING_COST * (strategy.views + strategy.uses_unmasked)


def phases(
    recipe: Recipe, strategy: Strategy, images: int, image: Size, patch: Size, unit: MaskUnit = PIXELS
) -> list[Phase]:
    """Return the phases of a training on this many images, in order.

    With `search: frozen`, every image's masks are searched for once, in a phase of their own. Otherwise they are chosen
    anew in every epoch with masks. A budget of `passes` pays for the search and for as many batches with masks as fit.

    Raises:
        InputError: If the strategy cannot work with these sizes, or the budget is too small.
    """
    steps_per_epoch = math.ceil(images / recipe.batch_size)
    search_cost = strategy.views_searched(image, patch, unit) * search_pass_cost(strategy)
    masked_cost = cost_of_views(strategy)
    found = []
    if recipe.unmasked_epochs:
        found.append(Phase(UNMASKED, TRAINING_COST, recipe.unmasked_epochs, recipe.unmasked_epochs * steps_per_epoch))
    spent_first = 0
    if strategy.searches and recipe.search == "frozen":
        found.append(Phase(SEARCH, search_cost, 1, steps_per_epoch))
        spent_first = search_cost * images
    else:
        masked_cost += search_cost
    if recipe.passes is None:
        return [*found, Phase(MASKED, masked_cost, recipe.epochs, recipe.epochs * steps_per_epoch)]

    whole_epochs, images_left = divmod(int((recipe.passes - spent_first) // masked_cost), images)
    extra_steps = images_left // recipe.batch_size
    steps = whole_epochs * steps_per_epoch + extra_steps
    if steps < 1:
        least = spent_first + masked_cost * min(recipe.batch_size, images)
        raise InputError(
            f"passes: {recipe.passes:,} does not pay for one batch, which takes {least:,}. passes counts all the "
            f"images together, and an epoch takes {masked_cost * images:,}. Raise it."
        )
    epochs = whole_epochs + extra_steps * recipe.batch_size / images
    if recipe.warmup_epochs and math.ceil(recipe.warmup_epochs * steps_per_epoch) >= steps:
        raise InputError(
            f"passes: {recipe.passes:,} pays for {epochs:.3g} epochs, which warmup_epochs ({recipe.warmup_epochs:g}) "
            "would take up. Raise passes, or shorten the warm-up."
        )
    return [*found, Phase(MASKED, masked_cost, epochs, steps)]
