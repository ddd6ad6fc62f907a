"""Ranks a hyperparameter candidate from the per-image results of its evaluation.

The metric alone is not enough. A model that always answers one class certifies that class's share of the images, which
can be more than any useful model certifies. And a hard metric is often 0 for every candidate, so ties must be broken.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tasks.core.values import Merit
from tasks.defences.certifier import ALERT
from tasks.evaluations.attack import Attack
from tasks.evaluations.base import Evaluation
from tasks.evaluations.certification import Certification

NEARLY_ALWAYS = 0.9
"""The share of the images from which a model counts as always giving one answer."""
_SIGNS = {"higher": 1, "lower": -1}


class Favourite(NamedTuple):
    """The class that a model predicts most often, and how often it does so."""

    label: int
    share: float
    """The share of all images, or of the other classes' images if that is lower, so that a large class is no fault."""


_NO_FAVOURITE = Favourite(ALERT, 0.0)


def favourite_class(answers: pd.Series, labels: pd.Series) -> Favourite:
    """Find the class that a model predicts most often, from its predictions and the true labels."""
    label = int(answers.mode()[0])
    on_other_classes = answers[labels != label]
    if label == ALERT or on_other_classes.empty:
        return Favourite(label, 0.0)
    return Favourite(label, float(min((answers == label).mean(), (on_other_classes == label).mean())))


def _favourite_by_hits(hits: pd.Series, labels: pd.Series) -> Favourite:
    """Detect a model that always predicts one class, from results that say only whether each image was correct.

    Such a model is correct on all the images of one class, and on none of any other class.
    """
    accuracy_by_class = hits.groupby(labels).mean().dropna().sort_values()
    if len(accuracy_by_class) < 2:
        return _NO_FAVOURITE
    share = float(min(accuracy_by_class.iloc[-1], 1 - accuracy_by_class.iloc[-2]))
    return Favourite(int(accuracy_by_class.index[-1]), share if share >= NEARLY_ALWAYS else 0.0)


def _predicted_classes(evaluation: Evaluation, rows: pd.DataFrame) -> pd.Series | None:
    """Return the result column that holds the predicted class, or None if there is none."""
    for name in (type(evaluation).declarations().answer, "prediction", "defended"):
        if name in rows and pd.api.types.is_integer_dtype(rows[name]):
            return rows[name]
    return None


def _alerts(evaluation: Evaluation, rows: pd.DataFrame) -> pd.Series:
    """Flag the rows in which a defence raised an alert."""
    if not isinstance(evaluation, Certification | Attack):
        return pd.Series(False, rows.index)
    return rows["alert"] if "alert" in rows else pd.Series(rows.get("defended") == ALERT, rows.index)


def _tie_breakers(evaluation: Evaluation, rows: pd.DataFrame, other_means: dict[str, float]) -> list[float]:
    """List the scores that break a tie between tuning candidates, the most important first.

    They are the mean accuracy under a single mask and the accuracy of the predicted classes, where the results give
    those, and then the means of the evaluation's other metrics.
    """
    scores = []
    if isinstance(evaluation, Certification | Attack) and "one_mask" in rows and rows["one_mask"].notna().all():
        scores.append(float((np.stack(list(rows["one_mask"])) == rows[["label"]].to_numpy()).mean()))
    answers = _predicted_classes(evaluation, rows)
    if answers is not None:
        scores.append(float((answers == rows["label"]).mean()))
    scores += [other_means[name] for name in type(evaluation).declarations().in_order(other_means)]
    return np.nan_to_num(scores).tolist()


def merit_of(evaluation: Evaluation, metric: str, table: pa.Table, clean_accuracy: float | None = None) -> Merit:
    """Return the scores by which a tuning candidate is ranked, from its per-image results in `table`.

    The mean of `metric` comes first, and then tie-breakers, of which `clean_accuracy` is the last. A candidate that
    nearly always predicts one class gets no scores, and cannot win. If the metric is a share of correct images, a
    candidate that strongly favours one class gets no credit for that class's images, and one that nearly always raises
    an alert gets none for its alerts.
    """
    rows = table.to_pandas()
    declared = type(evaluation).declarations()
    values = {name: column.astype(float) for name, column in evaluation.metrics(rows).items()}
    signs = {name: _SIGNS.get(declared.metric(name).better or "") for name in values}

    def mean_over_images(column: pd.Series) -> float:
        return float(column.groupby(rows["image"]).mean().mean())

    signed_means = {name: sign * mean_over_images(values[name]) for name, sign in signs.items() if sign}
    score = signed_means.pop(metric)
    if not math.isfinite(score):
        return Merit(rank=[], flaw=f"has no finite {declared.metric(metric).label}")

    labels = rows["label"]
    answers = _predicted_classes(evaluation, rows)
    counts_hits = declared.metric(metric).hits and signs[metric] == 1
    favourite = _NO_FAVOURITE
    if answers is not None:
        favourite = favourite_class(answers, labels)
    elif counts_hits:
        favourite = _favourite_by_hits(values[metric], labels)
    bias = f"gives one class to {favourite.share:.0%} of the other classes' images"
    if favourite.share >= NEARLY_ALWAYS:
        return Merit(rank=[], flaw=bias)

    uncounted = {}  # flags for the rows that earn no credit, by the reason
    halfway_from_chance = (1 + 1 / max(labels.nunique(), 1)) / 2
    alerts = _alerts(evaluation, rows)
    if counts_hits and favourite.share >= halfway_from_chance:
        uncounted[f"{bias}, so it was ranked without that class"] = labels == favourite.label
    if counts_hits and alerts.mean() >= NEARLY_ALWAYS:
        uncounted[f"raises an alert on {alerts.mean():.0%} of the images, so it was ranked without those"] = alerts
    if uncounted:
        score = mean_over_images(values[metric].mask(np.any(list(uncounted.values()), axis=0), 0))
    rank = [score, *_tie_breakers(evaluation, rows, signed_means), clean_accuracy or 0.0]
    # Rounded, so that floating-point noise from the order of a sum breaks no tie.
    return Merit(rank=[round(value, 12) for value in rank], flaw=", and ".join(uncounted))
