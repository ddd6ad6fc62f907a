"""The numeric settings that a curve can run along, read from columns alone, so that it needs no plug-in."""

import math

from tasks.core.values import Columns
from tasks.evaluations.declarations import PERCENT, Axis, Declarations

_USUAL = {
    "patch": Axis("Patch side", "px"),
    "masks": Axis("Masks a side"),
    "grid": Axis("Cells a side"),
    "band": Axis("Band", "px"),
    "mass": Axis("Attention mass", PERCENT),
    "drop": Axis("Information lost", PERCENT),
    "lr": Axis("Learning rate"),
}
_FOLLOW = {"patch_h": "patch", "patch_w": "patch", "patch_area": "patch", "mask_rows": "masks", "mask_columns": "masks"}


def settings_in(columns: Columns) -> Columns:
    """One value for each setting: a patch's sides are one, and the masks really used follow from the others."""
    sides = [columns[key] for key in ("patch_h", "patch_w", "patch_area") if columns.get(key) is not None]
    own = {key: value for key, value in columns.items() if key.removesuffix("_builtin") not in _FOLLOW}
    return own | ({"patch": "x".join(map(str, sides))} if sides else {})


def _side(height: object, width: object) -> int | None:
    return int(str(height)) if height == width and str(height).isdecimal() else None


def levels_in(columns: Columns) -> dict[str, float]:
    """Each setting that is one number. A patch, a mask set or a grid counts by its side, if it is square."""
    levels = settings_in(columns)
    if columns.get("patch_area"):
        levels["patch"] = math.ceil(math.sqrt(columns["patch_area"]))
    elif "patch_h" in columns:
        levels["patch"] = _side(columns["patch_h"], columns.get("patch_w"))
    if columns.get("mask_rows") and "masks" in levels:
        levels["masks"] = _side(columns["mask_rows"], columns.get("mask_columns"))
    if isinstance(grid := columns.get("grid"), str):
        levels["grid"] = _side(*grid.partition("x")[::2])
    return {key: value for key, value in levels.items() if type(value) in (int, float) and math.isfinite(value)}


def axis_of(setting: str, declared: Declarations | None = None) -> Axis:
    name = setting.removesuffix("_builtin")
    return (declared and declared.axes.get(name)) or _USUAL.get(name) or Axis(name.replace("_", " ").capitalize())
