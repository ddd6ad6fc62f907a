"""Reads a sweep file's `train:` section as a space of recipes: single values, lists and, for tuning, ranges."""

from typing import Any, NamedTuple

from orchestrator.store.studies import Dimension, Point
from orchestrator.sweep.document import Value
from orchestrator.sweep.validation import MAX_CELLS, Pairs, combinations, take_patch, validated
from tasks.core.errors import suggest
from tasks.training.recipe import Recipe

RANGES = ("uniform", "loguniform")


class PatchedRecipe(NamedTuple):
    """A set of training hyperparameters, together with the size of the adversarial patch that it trains for."""

    recipe: Recipe
    patch: str | None
    """None means the cell's own patch."""


def numeric_settings() -> dict[str, bool]:
    """Return the training settings that can be given as ranges, each mapped to whether it is a whole number."""
    properties = Recipe.model_json_schema()["properties"]
    kinds = {key: schema.get("anyOf", [schema])[0]["type"] for key, schema in properties.items()}
    return {key: kind == "integer" for key, kind in kinds.items() if kind in ("integer", "number")}


def _range(key: str, value: Value) -> Dimension:
    """Check a range such as `lr: {loguniform: [1e-4, 1e-2]}`, and return it as a dimension to tune."""
    numeric = numeric_settings()
    if key not in numeric:
        value.refuse(f"'{key}' is not a setting that can be a range. {suggest(key, numeric)}")
    kind = next(iter(value.content), "")
    if len(value.content) != 1 or kind not in RANGES:
        value.refuse(f"write a range as {key}: {{loguniform: [low, high]}}, or with uniform.")
    ends = value.content[kind].each()
    numbers = [getattr(validated(Recipe, {key: end}, end), key) for end in ends]
    if len(numbers) != 2 or None in numbers or numbers[0] >= numbers[1]:
        value.refuse(f"the range of {key} takes two numbers, the lower first.")
    if kind == "loguniform" and numbers[0] <= 0:
        value.refuse(f"a loguniform range cannot reach 0. Begin that of {key} above it, or use uniform.")
    return Dimension(numbers[0], numbers[1], log=kind == "loguniform", whole=numeric[key])


class RecipeSpace:
    """All the sets of training hyperparameters that one `train:` section allows, through its lists and its ranges."""

    def __init__(self, train: Pairs, at: Value) -> None:
        self._train = train
        self._at = at
        self.ranges = {key: _range(key, value) for key, value in train.items() if isinstance(value.content, dict)}
        lists = {key: len(value.content) for key, value in train.items() if isinstance(value.content, list)}
        choices = {key: Dimension(0, count - 1, whole=True, choice=True) for key, count in lists.items() if count > 1}
        varying = choices | self.ranges
        self.dimensions = {key: varying[key] for key in train if key in varying}
        """The settings that vary, in the file's order."""
        ends = {key: train[key].content["loguniform" if span.log else "uniform"] for key, span in self.ranges.items()}
        self.corners = [self._recipe(pairs) for pairs in combinations(train | ends, at, MAX_CELLS)]
        """Every combination of the lists and of the ranges' ends. Without ranges, that is the whole grid."""

    def _recipe(self, pairs: Pairs) -> PatchedRecipe:
        patch = take_patch(pairs)
        return PatchedRecipe(validated(Recipe, pairs, self._at, ("patch",)), patch)

    def at_point(self, point: Point) -> PatchedRecipe:
        """Return the full training settings for the hyperparameter values that tuning has sampled."""

        def chosen(key: str, value: Value) -> Value:
            if key in self.ranges:
                return Value(point[key], value.where)
            return value.content[int(point.get(key, 0))] if isinstance(value.content, list) else value

        return self._recipe({key: chosen(key, value) for key, value in self._train.items()})

    def refuse_ranges(self, why: str) -> None:
        """Raise `InputError` if any hyperparameter is given as a range to tune.

        `why` completes the message "lr is a range, which ...".
        """
        for key in self.ranges:
            self._train[key].refuse(f"{key} is a range, which {why}")

    def written(self) -> dict[str, Any]:
        """Return the `train:` section as plain values, as the file has it."""
        return {key: value.plain() for key, value in self._train.items()}
