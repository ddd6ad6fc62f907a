"""Finds the numeric settings that a figure can use as its x-axis.

Only result columns are read, so this works without the plug-in that made the results.
"""

import math

from tasks.core.values import Columns
from tasks.evaluations.declarations import PERCENT, Axis, Declarations

# An axis's label is also part of the keys of MLflow's "series/" metrics, so rewording one renames those.
DROP_AXIS = Axis("Information lost", PERCENT)
_DEFAULT_AXES = {
    "patch": Axis("Patch side", "px"),
    "masks": Axis("Masks a side"),
    "cascade": Axis("Cascade threshold"),
    "grid": Axis("Cells a side"),
    "band": Axis("Band", "px"),
    "mass": Axis("Attention mass", PERCENT),
    "drop": DROP_AXIS,
}
_PATCH_COLUMNS = ("patch_h", "patch_w", "patch_area")
_DERIVED_COLUMNS = (*_PATCH_COLUMNS, "mask_rows", "mask_columns")


def settings_in(columns: Columns) -> Columns:
    """Turn the columns that describe an evaluation in the results table into a dictionary with one value per setting.

    The patch's size columns are merged into `patch`, such as "5x5". `mask_rows` and `mask_columns` are left out, since
    they follow from the other settings.
    """
    settings = {key: value for key, value in columns.items() if key not in _DERIVED_COLUMNS}
    patch = [columns[key] for key in _PATCH_COLUMNS if columns.get(key) is not None]
    if patch:
        settings["patch"] = "x".join(map(str, patch))
    return settings


def _side_if_square(height: object, width: object) -> int | None:
    return int(str(height)) if height == width and str(height).isdecimal() else None


def levels_in(columns: Columns) -> dict[str, float]:
    """Return an evaluation's numeric settings, which a figure can use as axes, from its columns in the results table.

    A square patch or grid counts as one number, the length of its side.
    """
    levels = settings_in(columns)
    if columns.get("patch_area"):
        levels["patch"] = math.ceil(math.sqrt(columns["patch_area"]))
    elif "patch_h" in columns:
        levels["patch"] = _side_if_square(columns["patch_h"], columns.get("patch_w"))
    if columns.get("mask_rows") and "masks" in levels:
        levels["masks"] = _side_if_square(columns["mask_rows"], columns.get("mask_columns"))
    grid = columns.get("grid")
    if isinstance(grid, str):
        down, _, across = grid.partition("x")
        levels["grid"] = _side_if_square(down, across)
    return {key: value for key, value in levels.items() if type(value) in (int, float) and math.isfinite(value)}


def axis_of(setting: str, declared: Declarations | None = None) -> Axis:
    """Return the label and unit for a figure's axis that shows this setting.

    They come from the evaluation's declarations if possible, then from built-in defaults, and else from the setting's
    name.
    """
    if declared and setting in declared.axes:
        return declared.axes[setting]
    return _DEFAULT_AXES.get(setting) or Axis(setting.replace("_", " ").capitalize())
