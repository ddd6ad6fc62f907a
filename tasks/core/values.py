"""The types of plain values that are saved as JSON or in tables."""

from typing import Any

from typing_extensions import NotRequired, TypedDict  # noqa: UP035  # pydantic refuses typing's before Python 3.12

Columns = dict[str, Any]
"""Settings as result columns. Their values are scalars, unless a plug-in has a setting that is not."""
Identity = dict[str, Any]
"""All that bears on a step's result, as JSON. Its digest is the step's id."""
DefenceSettings = dict[str, Any]
"""The arguments of a `DefendedModel`, as a saved model holds them."""


class MetricValue(TypedDict):
    metric: str
    value: float
    n: int
    ci_low: float | None
    ci_high: float | None


class Merit(TypedDict):
    """How a search's candidate ranks among its rivals."""

    rank: list[float]
    """Compared in order, and higher is better: the score, then what breaks ties. Empty if it must not win."""
    flaw: str
    """Why it must not win, or why it ranks below its score, in words that follow "it". Empty if neither is so."""


class Validation(TypedDict, total=False):
    """On a fixed part of the holdout, after an epoch."""

    clean_accuracy: float
    certified_accuracy: float
    certified_by: str
    """The evaluation's title."""
    score: float
    scored_by: str
    """A search's evaluation and metric."""
    merit: Merit


class CurvePoint(Validation):
    """Means over the steps since the point before. A frozen search has no loss and no accuracy."""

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
