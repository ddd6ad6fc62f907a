"""Type definitions for the plain dictionaries that are saved as JSON or in tables."""

from typing import Any

from typing_extensions import NotRequired, TypedDict  # noqa: UP035  # pydantic refuses typing's before Python 3.12

Columns = dict[str, Any]
"""Settings as columns of the results table. The values are scalars, unless a plug-in has a setting that is not."""
Identity = dict[str, Any]
"""Everything that affects a step's result, as JSON values. The step's id is the digest of this."""
DefenceSettings = dict[str, Any]
"""The arguments of a `DefendedModel`, in the form in which a saved model keeps them."""
CodeRecord = dict[str, dict[str, str]]
"""The digests and text of the user's code behind a model or a defence. saved_code.py gives the format."""
ZERO_SHOT = "zero_shot"
"""The key of a saved model's config that says how its zero-shot head was made."""
DEFENCE_CODE = "defence_code"
"""The key in a saved model's config.json under which the code of a plug-in defence is recorded."""


class MetricValue(TypedDict):
    """One metric's mean over `n` images, with a 95% confidence interval if it is a rate, such as an accuracy."""

    metric: str
    value: float
    n: int
    ci_low: float | None
    ci_high: float | None


class Merit(TypedDict):
    """How well a candidate in hyperparameter tuning did, in a form that can be compared with the other candidates."""

    rank: list[float]
    """The score and then its tie-breakers, compared in order; higher is better. Empty if the candidate cannot win."""
    flaw: str
    """Why the candidate must not win or ranks below its score, worded to follow "it". Empty if nothing is wrong."""


class Validation(TypedDict, total=False):
    """The measurements taken after an epoch of training, on a fixed part of the held-out images."""

    clean_accuracy: float
    certified_accuracy: float
    certified_by: str
    """The title of the evaluation that measured `certified_accuracy`."""
    score: float
    scored_by: str
    """The evaluation and metric that gave `score`, by which hyperparameter tuning compares its candidates."""
    merit: Merit


class CurvePoint(Validation):
    """One point of a training curve, which holds means over the optimiser steps since the previous point.

    `loss` and `accuracy` are None in a phase that only searches for masks and does not update the weights.
    """

    step: int
    epoch: float
    phase: str
    images: int
    seconds: float
    loss: float | None
    accuracy: float | None
    search_passes: float
    images_per_second: float
    lr: NotRequired[float | None]


Curve = list[CurvePoint]


def setting_word(key: str, value: object) -> str:
    """Write a setting as one word without commas, for a cell's label: "lr=0.01", or "channels=16-32" for a list."""
    if isinstance(value, list | tuple):
        value = "-".join(map(str, value))
    return f"{key}={value}"
