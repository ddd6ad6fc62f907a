"""Puts evaluations and settings into a paper's words, for the tables and figures of a report.

Titles and result columns keep the sweep file's own words, because programs read those. This module needs only stored
values, so it also serves the results of plug-ins that are not installed.
"""

import re

from tasks.evaluations.axes import axis_of
from tasks.evaluations.declarations import Axis, Declarations, TitlePart

TIMES = "\u00d7"
_EVALUATIONS = {
    "certify": "double masking",
    "detect": "certified detection",
    "smooth": "derandomised smoothing",
    "classify": "plain classification",
    "attack": "per-image patch attack",
    "adversarial_patch": "universal patch attack",
    "patch_drop": "random patch drop",
    "pixel_drop": "random pixel drop",
    "salient_drop": "salient patch drop",
    "shuffle": "patch shuffle",
    "corner": "image in a corner",
    "segment": "segmentation by attention",
}
_PARTS = {
    "fp32": "float32",
    "mixed": "mixed precision",
    "fill mean": "mean-colour fill",
    "fill black": "black fill",
    "fill drop": "dropped tokens",
    "inference majority": "majority vote",
    "inference challenger": "challenger game",
    "rule hicert": "HiCert",
    "rule minority_reports": "Minority Reports",
    "exhaustive": "all mask pairs",
    "exhaustive False": "early exit",
    "positions": "with certified positions",
    "shape any": "any shape",
    "method gradient": "gradient method",
    "method random_search": "random search",
    "target random": "random target",
    "target least_likely": "least likely target",
    "target none": "untargeted",
    "outline circle": "circular",
    "outline square": "square",
}
_NUMBERS = {
    "patch": "{} patch",
    "masks": "{} masks",
    "asked": f"{{0}}{TIMES}{{0}} asked for",
    "grid": "{} grid",
    "drop": "{} dropped",
    "mass": "{} of the attention",
    "band": "{} px bands",
    "offset": "{} px offset",
    "cascade": "cascade at {}",
    "rotate": "rotated by up to {} degrees",
}
_COUNTS = {"steps": "step", "queries": "query", "repeats": "repeat", "restarts": "restart", "patches": "patch"}
_SETTINGS = {
    "lr": "learning rate",
    "unmasked_lr": "learning rate without masks",
    "unmasked_epochs": "epochs without masks",
    "warmup_epochs": "warm-up epochs",
    "step_epochs": "epochs between rate drops",
    "passes": "budget of forward passes",
    "optimizer": "optimiser",
    "ema": "EMA decay",
    "clip_grad": "gradient norm limit",
    "drop_path": "stochastic depth",
    "augment": "augmentation",
    "freeze": "frozen layers",
    "search": "mask search",
    "fill": "fill in training",
    "patch": "patch in training",
    "margin": "logit margin",
    "mean": "input mean",
    "std": "input standard deviation",
}
_VALUES = {
    "sgd": "SGD",
    "adamw": "AdamW",
    "one_cycle": "one-cycle",
    "fp32": "float32",
    "crop_flip": "crop and flip",
    "short_side": "short side",
}
# MLflow's series are named after the usual axes, so better words for figures are kept apart.
_FIGURE_AXES = {"masks": Axis("Masks per side"), "grid": Axis("Tiles per side")}


def with_times(text: str) -> str:
    """Typeset the sizes in a text, so that "3x3" gets a multiplication sign and "5px" a space."""
    return re.sub(r"(?<=\d)px\b", " px", re.sub(r"(?<=\d)x(?=\d)", TIMES, text))


def evaluation_name(kind: str, declared: Declarations) -> str:
    """Return what a paper would call a kind of evaluation, such as "double masking" for `certify`."""
    return declared.name or _EVALUATIONS.get(kind) or kind.replace("_", " ")


def phrase(part: TitlePart) -> str:
    """Put one part of an evaluation's title into words: "3x3" becomes a size of masks, and "steps 9" is "9 steps"."""
    setting, text = part
    if text in _PARTS:
        return _PARTS[text]
    value = text.removeprefix(f"{setting} ")
    if re.fullmatch(r"\d[\d.x]*(px|%)?", value):
        if setting in _NUMBERS:
            return _NUMBERS[setting].format(with_times(value))
        if setting in _COUNTS and value.isdecimal():
            return f"{int(value):,} {_COUNTS[setting] if value == '1' else setting}"
    if value == text:
        return text.replace("_", " ")
    name = setting.replace("_", " ")
    return f"no {name}" if value == "False" else f"{name} {value}"


def setting_name(key: str) -> str:
    """Return what a paper would call a setting of a training, a strategy or a model, such as "learning rate"."""
    return _SETTINGS.get(key) or key.removeprefix("args.").replace("_", " ")


def setting_value(value: object) -> str:
    """Write a setting's value as a paper would, without rounding it."""
    if isinstance(value, list | tuple):
        return ", ".join(
            f"({setting_value(item)})" if isinstance(item, list) else setting_value(item) for item in value
        )
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and not value.is_integer():
        return repr(value)
    if isinstance(value, int | float):
        return f"{int(value):,}" if abs(value) >= 10_000 else str(int(value))
    text = "none" if value is None else str(value)
    return with_times(text) if re.fullmatch(r"[\dx]+(px)?", text) else _VALUES.get(text, text)


def figure_axis(setting: str, declared: Declarations | None = None) -> Axis:
    """Return the label and unit of a figure's axis for an evaluation's setting or, without `declared`, a training's."""
    if declared is None:
        name = setting_name(setting)
        return Axis(name[0].upper() + name[1:], "px" if setting in ("patch", "band") else "")
    if setting in _FIGURE_AXES and setting not in declared.axes:
        return _FIGURE_AXES[setting]
    return axis_of(setting, declared)
