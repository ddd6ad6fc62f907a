"""Reads a sweep file's `train:` sections, and merges those of the sweep, a dataset, a model and a strategy."""

from orchestrator.sweep.setting_space import SettingSpace
from orchestrator.sweep.validation import Pairs, take_patch
from orchestrator.sweep.values import Value
from tasks.training.recipe import Recipe

_LENGTHS = ("epochs", "passes")  # the two ways to say how long a training is


def recipe_space(train: Pairs, at: Value) -> SettingSpace:
    """Return the recipes that a `train:` section allows."""
    return SettingSpace(Recipe, train, at, also=("patch",))


def read_recipe(space: SettingSpace, pairs: Pairs) -> tuple[Recipe, str | None]:
    """Validate one combination of training settings. Return its recipe, and any patch size of its own."""
    patch = take_patch(pairs)
    return space.settings(pairs), patch


def _lengths(train: Pairs) -> list[str]:
    return [key for key in _LENGTHS if key in train and train[key].content is not None]


def take_train(pairs: Pairs) -> Pairs:
    """Remove the `train` key from a mapping, check the training settings under it, and return them."""
    if "train" not in pairs:
        return {}
    value = pairs.pop("train")
    train = value.mapping()
    if len(_lengths(train)) > 1:
        from_file = [key for key in _LENGTHS if not train[key].is_override]
        if len(from_file) != 1:
            train["passes"].refuse("passes stands in place of epochs. Remove one of the two.")
        del train[from_file[0]]
    space = recipe_space(train, value)
    for corner in space.corners():  # so that a typo is found even if it is overridden
        read_recipe(space, corner)
    return train


def merged_train(*sections: Pairs) -> Pairs:
    """Merge `train:` sections, of which the later ones win. `epochs` and `passes` also replace each other."""
    merged: Pairs = {}
    for section in sections:
        if _lengths(section):
            merged = {key: value for key, value in merged.items() if key not in _LENGTHS or key in section}
        merged |= section
    return merged
