"""All that varies for one dataset, model and strategy: the recipe, the strategy's settings and the model's `args`."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.store.studies import Dimension, Point
from orchestrator.store.sweep_map import ARGS_PREFIX
from orchestrator.sweep.entries import Entry
from orchestrator.sweep.train_section import read_recipe, recipe_space
from orchestrator.sweep.validation import MAX_CELLS, Pairs
from orchestrator.sweep.values import Value
from tasks.models.model import Model
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe


class Variant(NamedTuple):
    """One value for each setting that varies."""

    model: Entry[Model]
    strategy: Entry[Strategy]
    recipe: Recipe
    patch: str | None
    """The size of the adversarial patch to train for. None means the cell's own patch."""

    def sort_key(self) -> tuple[str, ...]:
        """Return a key that orders variants in the same way whatever the order of the sweep file's keys.

        Stored studies know their candidates by this order, so whatever is added to the key must come last.
        """
        first = self.recipe.model_dump_json(exclude={"passes", "margin", "drop_path"})
        others = self.recipe.model_dump_json(), self.strategy.settings.model_dump_json()
        return first, self.patch or "", *others, repr(sorted(self.model.grid_args.items()))


class CellSpace:
    """All the variants of one dataset, model and strategy. Each is a cell or, with `tune`, a possible candidate."""

    def __init__(self, model: Entry[Model], strategy: Entry[Strategy], train: Pairs, at: Value) -> None:
        assert strategy.space is not None
        self._model = model
        self._strategy = strategy
        trains = strategy.settings.trains
        self._train = recipe_space(train if trains else {}, at)
        self._own = strategy.space
        self._column_of = {key: Recipe.column_for_strategy(key) for key in self._own.dimensions}
        self._args = {
            key: list(dict.fromkeys(repr(variant.grid_args[key]) for variant in model.variants))
            for key in model.grid_args
        }
        args = {key: Dimension(0, len(seen) - 1, whole=True, choice=True) for key, seen in self._args.items()}
        self.dimensions = (
            {ARGS_PREFIX + key: dimension for key, dimension in args.items() if dimension.high}
            | {self._column_of[key]: dimension for key, dimension in self._own.dimensions.items()}
            | self._train.dimensions
        )
        """The settings that vary, by the names that cells' labels give them."""
        self.has_ranges = bool(self._train.ranges or self._own.ranges)

        models = model.variants or (model,)
        strategies = [self._strategy_with(pairs) for pairs in self._own.corners()] if trains else [strategy]
        recipes = [read_recipe(self._train, pairs) for pairs in self._train.corners()]
        count = len(models) * len(strategies) * len(recipes)
        if count > MAX_CELLS:
            at.refuse(f"these lists make {count:,} combinations, over the limit of {MAX_CELLS:,}. Split the sweep.")
        self.corners = [
            Variant(one_model, one_strategy, *recipe)
            for one_model, one_strategy, recipe in itertools.product(models, strategies, recipes)
        ]
        """Every combination of the lists and of the ranges' ends. Without ranges, that is the whole grid."""

    def _strategy_with(self, pairs: Pairs) -> Entry[Strategy]:
        return replace(self._strategy, settings=self._own.settings(pairs))

    def at_point(self, point: Point) -> Variant:
        """Return the variant with the values that tuning has sampled."""
        args = {key: seen[int(point.get(ARGS_PREFIX + key, 0))] for key, seen in self._args.items()}
        model = next(
            variant
            for variant in self._model.variants or (self._model,)
            if args == {key: repr(value) for key, value in variant.grid_args.items()}
        )
        own = self._own.at_point({key: point[column] for key, column in self._column_of.items()})
        recipe = read_recipe(self._train, self._train.at_point(point))
        return Variant(model, self._strategy_with(own), *recipe)

    def refuse_ranges(self, why: str) -> None:
        """Raise `InputError` if any setting is a range. `why` completes the message "lr is a range, which ..."."""
        self._own.refuse_ranges(why)
        self._train.refuse_ranges(why)

    def written(self) -> dict[str, Any]:
        """Return the `train:` section, and the other settings that vary, as plain values."""
        own = {column: self._own.written[key].plain() for key, column in self._column_of.items()}
        args = {ARGS_PREFIX + key: seen for key, seen in self._args.items()}
        return {key: value.plain() for key, value in self._train.written.items()} | own | args
