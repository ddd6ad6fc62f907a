"""The result table's columns for training and evaluation settings.

A column has one name and one type in every sweep, whichever evaluations and plug-ins that sweep uses. Tables of
different sweeps can therefore be concatenated.
"""

from collections.abc import Iterable
from typing import Any

from orchestrator.store.sweep_map import ARGS_COLUMN, DATASET_COLUMN, CellRecord
from tasks.core.errors import InputError
from tasks.core.registry import ATTACK_METHODS, DEFENCES, EVALUATIONS, STRATEGIES
from tasks.core.settings import Settings, value_types
from tasks.evaluations.base import Evaluation
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe

_ARROW_TYPES = {bool: "bool", int: "int64", float: "double"}
_TRAINING_PREFIX = "train_"
# Whole numbers that are worked out from a setting, such as the height and width of `patch`.
_DERIVED = ("train_patch_h", "train_patch_w", "patch_h", "patch_w", "mask_rows", "mask_columns", "patch_area")
# The columns that say which result a row holds. No setting may have one of these names.
_RESERVED = {
    *("dataset", "model", "strategy", "seed", "evaluation", "split", "title", "selected", "step_id", "training_id"),
    *("metric", "value", "n", "ci_low", "ci_high", "skipped", "search_passes", "training_seconds", "status", "note"),
    *("image", "label", "class_name", DATASET_COLUMN),
}


def column_types() -> dict[str, str]:
    """Return the Arrow type, such as "int64", of each results column that holds a training or evaluation setting.

    Raises:
        InputError: A plug-in has a setting whose column is reserved, or already has another type.
    """
    types = dict.fromkeys(_DERIVED, "int64") | {DATASET_COLUMN: "string"}
    for prefix, owner in _classes_with_settings():
        renamed = owner.renamed_columns if issubclass(owner, Evaluation) else {}
        if issubclass(owner, Strategy):
            renamed = {setting: Recipe.column_for_strategy(setting) for setting in owner.setting_fields()}
        for setting, field in owner.setting_fields().items():
            if setting == "patch" and not issubclass(owner, Strategy):
                continue
            column = prefix + renamed.get(setting, setting)
            arrow_type = _arrow_type(field.annotation)
            if arrow_type == "int64" and types.get(column) == "double":  # such a column holds whole numbers too
                arrow_type = "double"
            if column in _RESERVED or types.get(column, arrow_type) != arrow_type:
                raise InputError(
                    f"the setting '{setting}' of {owner.__name__} clashes with the result column '{column}'. "
                    "Give the setting another name."
                )
            types[column] = arrow_type
    return dict(sorted(types.items(), key=lambda item: (not item[0].startswith(_TRAINING_PREFIX), item[0])))


def args_column_types(cells: Iterable[CellRecord]) -> dict[str, str]:
    """Return the Arrow type of the column of each model argument that the cells sweep.

    An architecture declares no types, so the values decide: numbers are doubles, and anything but a bool is text.
    """
    kinds: dict[str, set[str]] = {}
    for cell in cells:
        for key, value in cell.args.items():
            seen = kinds.setdefault(ARGS_COLUMN + key, set())
            if value is not None:
                seen.add(_ARROW_TYPES.get(float if type(value) is int else type(value), "string"))
    return {column: seen.pop() if len(seen) == 1 else "string" for column, seen in kinds.items()}


def _classes_with_settings() -> list[tuple[str, type[Settings]]]:
    """List the classes whose settings become results columns: `Recipe`, and all the components but data sets.

    Each is paired with the prefix of its columns' names, which is "train_" or empty.
    """
    trainings = [(_TRAINING_PREFIX, owner) for owner in (Recipe, *STRATEGIES.all().values())]
    others = [owner for registry in (EVALUATIONS, DEFENCES, ATTACK_METHODS) for owner in registry.all().values()]
    return trainings + [("", owner) for owner in others]


def _arrow_type(annotation: Any) -> str:
    """Return the Arrow type for a setting's results column. Any setting but a number or a bool is kept as text."""
    types = value_types(annotation)
    if types == {int, float}:
        return "double"
    return _ARROW_TYPES.get(types.pop(), "string") if len(types) == 1 else "string"
