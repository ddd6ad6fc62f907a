"""`train:` as a space of recipes: single values, lists and, for a search, ranges."""

from typing import Any, NamedTuple

from orchestrator.store.searches import Dimension, Point
from orchestrator.sweep.document import Value
from orchestrator.sweep.validating import MAX_CELLS, Pairs, combinations, take_patch, validated
from tasks.core.errors import suggest
from tasks.training.recipe import Recipe

RANGES = ("uniform", "loguniform")


class PatchedRecipe(NamedTuple):
    recipe: Recipe
    patch: str | None
    """The patch to train for, where that is not the cell's own."""


def numeric_settings() -> dict[str, bool]:
    """Those that can be ranges, and whether each is a whole number."""
    kinds = {
        key: each.get("anyOf", [each])[0]["type"] for key, each in Recipe.model_json_schema()["properties"].items()
    }
    return {key: kind == "integer" for key, kind in kinds.items() if kind in ("integer", "number")}


def _range(key: str, value: Value) -> Dimension:
    if key not in (numeric := numeric_settings()):
        value.refuse(f"'{key}' is not a setting that can be a range. {suggest(key, numeric)}")
    if len(value.content) != 1 or (kind := next(iter(value.content))) not in RANGES:
        value.refuse(f"write a range as {key}: {{loguniform: [low, high]}}, or with uniform.")
    ends = value.content[kind].each()
    numbers = [getattr(validated(Recipe, {key: end}, end), key) for end in ends]
    if len(numbers) != 2 or None in numbers or numbers[0] >= numbers[1]:
        value.refuse(f"the range of {key} takes two numbers, the lower first.")
    if kind == "loguniform" and numbers[0] <= 0:
        value.refuse(f"a loguniform range cannot reach 0. Begin that of {key} above it, or use uniform.")
    return Dimension(numbers[0], numbers[1], log=kind == "loguniform", whole=numeric[key])


class RecipeSpace:
    def __init__(self, train: Pairs, at: Value) -> None:
        self._train, self._at = train, at
        self.ranges = {key: _range(key, value) for key, value in train.items() if isinstance(value.content, dict)}
        lists = {key: len(value.content) for key, value in train.items() if isinstance(value.content, list)}
        choices = {key: Dimension(0, count - 1, whole=True, choice=True) for key, count in lists.items() if count > 1}
        self.dimensions = {key: each for key in train if (each := self.ranges.get(key) or choices.get(key))}
        """The settings that vary, in the file's order."""
        ends = {key: train[key].content[RANGES[each.log]] for key, each in self.ranges.items()}
        self.corners = [self._recipe(pairs) for pairs in combinations(train | ends, at, MAX_CELLS)]
        """Every combination of the lists and of the ranges' ends. Without ranges, that is the whole grid."""

    def _recipe(self, pairs: Pairs) -> PatchedRecipe:
        patch = take_patch(pairs)
        return PatchedRecipe(validated(Recipe, pairs, self._at, ("patch",)), patch)

    def at_point(self, point: Point) -> PatchedRecipe:
        def chosen(key: str, value: Value) -> Value:
            if key in self.ranges:
                return Value(point[key], value.where)
            return value.content[int(point.get(key, 0))] if isinstance(value.content, list) else value

        return self._recipe({key: chosen(key, value) for key, value in self._train.items()})

    def refuse_ranges(self, why: str) -> None:
        for key in self.ranges:
            self._train[key].refuse(f"{key} is a range, which {why}")

    def written(self) -> dict[str, Any]:
        return {key: value.plain() for key, value in self._train.items()}
