"""The settings' columns in result tables. Each has one type in every sweep, whichever evaluations that has."""

from typing import Any, get_args

from orchestrator.store.sweep_map import YIELDED
from tasks.core.errors import InputError
from tasks.core.registry import EVALUATIONS, STRATEGIES, Component
from tasks.core.settings import Settings
from tasks.core.values import Columns
from tasks.training.recipe import Recipe

_TYPES = {bool: "bool", int: "int64", float: "double"}
_RESERVED = {"dataset", "model", "strategy", "seed", "evaluation", "step_id", "metric", "value", "n", "image", "label"}


def _type_of(annotation: Any) -> str:
    for kind, name in _TYPES.items():
        if annotation is kind:
            return name
    return next((found for part in get_args(annotation) if (found := _type_of(part)) != "string"), "string")


def _owners() -> list[tuple[str, type[Settings]]]:
    """Each class that has settings, with the prefix of their columns."""
    trainings = [("train_", cls) for cls in (Recipe, *STRATEGIES.all().values())]
    return trainings + [("", cls) for cls in EVALUATIONS.all().values()]


def _name(cls: type[Settings], prefix: str, key: str) -> str:
    """A newer built-in setting leaves its name to a plug-in that has it with another type. The recipe's, with any."""
    if cls is Recipe and key in Recipe.later_settings():
        return key + YIELDED * any(key in strategy.model_fields for strategy in STRATEGIES.all().values())
    if not issubclass(cls, Component) or not cls.is_built_in():
        return key
    if key in cls.model_fields and not cls.yields_to_plug_ins and key not in cls.later_settings():
        return key
    kind = _type_of(cls.model_fields[key].annotation) if key in cls.model_fields else "int64"
    plug_ins = [other for start, other in _owners() if start == prefix and not other.__module__.startswith("tasks.")]
    theirs = {_type_of(other.model_fields[key].annotation) for other in plug_ins if key in other.model_fields}
    return key + YIELDED * bool(theirs - {kind})


def own_columns(component: Settings, columns: Columns, prefix: str = "") -> Columns:
    """Its columns under the names that `column_types` has for them, less the prefix."""
    return {_name(type(component), prefix, key): value for key, value in columns.items()}


def column_types() -> dict[str, str]:
    """Arrow's name for the type of every training and evaluation setting."""
    types = dict.fromkeys(("train_patch_h", "train_patch_w", "patch_h", "patch_w"), "int64")
    of_the_recipe = Recipe.model_fields.keys() - Recipe.later_settings().keys()
    for prefix, cls in _owners():
        for key, field in cls.model_fields.items():
            column, kind = prefix + _name(cls, prefix, key), _type_of(field.annotation)
            taken = column in _RESERVED or (prefix and cls is not Recipe and key in of_the_recipe)
            if key != "patch" and (taken or types.setdefault(column, kind) != kind):
                raise InputError(
                    f"the setting '{key}' of {cls.__name__} clashes with the result column {column}. Rename it."
                )
    derived = (_name(EVALUATIONS.find("certify"), "", key) for key in ("mask_rows", "mask_columns", "patch_area"))
    types = dict.fromkeys(derived, "int64") | types
    return dict(sorted(types.items(), key=lambda item: (not item[0].startswith("train_"), item[0])))
