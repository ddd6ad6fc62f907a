"""The settings' columns in result tables. Each has one type in every sweep, whichever evaluations that has."""

from typing import Any, get_args

from tasks.core.errors import InputError
from tasks.core.registry import EVALUATIONS, STRATEGIES
from tasks.core.settings import Settings
from tasks.training.recipe import Recipe

_TYPES = {bool: "bool", int: "int64", float: "double"}
_RESERVED = {"dataset", "model", "strategy", "seed", "evaluation", "step_id", "metric", "value", "n", "image", "label"}


def _type_of(annotation: Any) -> str:
    for kind, name in _TYPES.items():
        if annotation is kind:
            return name
    return next((found for part in get_args(annotation) if (found := _type_of(part)) != "string"), "string")


def column_types() -> dict[str, str]:
    """Arrow's name for the type of every training and evaluation setting."""
    types = dict.fromkeys(("train_patch_h", "train_patch_w", "patch_h", "patch_w"), "int64")
    owners: list[tuple[str, type[Settings]]] = [("train_", cls) for cls in (Recipe, *STRATEGIES.all().values())]
    for prefix, cls in owners + [("", cls) for cls in EVALUATIONS.all().values()]:
        for key, field in cls.model_fields.items():
            column, kind = prefix + key, _type_of(field.annotation)
            taken = column in _RESERVED or (prefix and cls is not Recipe and key in Recipe.model_fields)
            if key != "patch" and (taken or types.setdefault(column, kind) != kind):
                raise InputError(
                    f"the setting '{key}' of {cls.__name__} clashes with the result column {column}. Rename it."
                )
    types = {"mask_rows": "int64", "mask_columns": "int64"} | types
    return dict(sorted(types.items(), key=lambda item: (not item[0].startswith("train_"), item[0])))
