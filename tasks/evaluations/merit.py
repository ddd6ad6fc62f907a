"""Ranks a search's candidate from the rows of its evaluation.

The metric alone is not enough. A model that always answers one class certifies that class's share of the images, which
can be more than any useful model certifies. And a hard metric is often 0 for every candidate.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tasks.core.values import Merit
from tasks.defences.base import ALERT
from tasks.evaluations.base import Evaluation
from tasks.evaluations.defended import Certifying

NEARLY_ALWAYS = 0.9


class Favourite(NamedTuple):
    """The class that a model answers most often."""

    label: int
    share: float
    """Of all images, or of the other classes' images if that is lower. So being right on a large class adds nothing."""


def favourite_class(answers: pd.Series, labels: pd.Series) -> Favourite:
    label = int(answers.mode()[0])
    others = answers[labels != label]
    if label == ALERT or others.empty:
        return Favourite(label, 0.0)
    return Favourite(label, float(min((answers == label).mean(), (others == label).mean())))


def _favourite_by_hits(hits: pd.Series, labels: pd.Series) -> Favourite:
    """For rows without answers. A constant model hits all the images of one class, and none of any other class."""
    by_class = hits.groupby(labels).mean().dropna().sort_values()
    if len(by_class) < 2:
        return Favourite(ALERT, 0.0)
    share = float(min(by_class.iloc[-1], 1 - by_class.iloc[-2]))
    return Favourite(int(by_class.index[-1]), share if share >= NEARLY_ALWAYS else 0.0)


def _answers(evaluation: Evaluation, rows: pd.DataFrame) -> pd.Series | None:
    """The class that was predicted in each row, if the rows hold that."""
    columns = (type(evaluation).declarations().answer, "prediction", "defended")
    return next((rows[name] for name in columns if name in rows and pd.api.types.is_integer_dtype(rows[name])), None)


def _alerts(evaluation: Evaluation, rows: pd.DataFrame) -> pd.Series:
    if not isinstance(evaluation, Certifying):
        return pd.Series(False, rows.index)
    return rows["alert"] if "alert" in rows else pd.Series(rows.get("defended") == ALERT, rows.index)


def _tie_breakers(evaluation: Evaluation, rows: pd.DataFrame, means: dict[str, float]) -> list[float]:
    """The share of the one-mask views that are right, then of the answers, and then the evaluation's other metrics."""
    finer = []
    if isinstance(evaluation, Certifying) and "one_mask" in rows and rows["one_mask"].notna().all():
        finer.append(float((np.stack(list(rows["one_mask"])) == rows[["label"]].to_numpy()).mean()))
    if (answers := _answers(evaluation, rows)) is not None:
        finer.append(float((answers == rows["label"]).mean()))
    finer += [means[name] for name in type(evaluation).declarations().in_order(means)]
    return np.nan_to_num(finer).tolist()


def merit_of(evaluation: Evaluation, metric: str, table: pa.Table, clean_accuracy: float | None = None) -> Merit:
    """How a candidate ranks by one metric of an evaluation's rows. Its accuracy without masks breaks the last ties."""
    rows, declared = table.to_pandas(), type(evaluation).declarations()
    values = {name: column.astype(float) for name, column in evaluation.metrics(rows).items()}
    signs = {name: {"higher": 1, "lower": -1}.get(declared.metric(name).better or "") for name in values}

    def mean(column: pd.Series) -> float:
        return float(column.groupby(rows["image"]).mean().mean())

    means = {name: sign * mean(values[name]) for name, sign in signs.items() if sign}
    if not math.isfinite(score := means.pop(metric)):
        return Merit(rank=[], flaw=f"has no finite {declared.metric(metric).label}")

    labels, answers, alerts = rows["label"], _answers(evaluation, rows), _alerts(evaluation, rows)
    counts_hits = declared.metric(metric).hits and signs[metric] == 1
    favourite = Favourite(ALERT, 0.0)
    if answers is not None:
        favourite = favourite_class(answers, labels)
    elif counts_hits:
        favourite = _favourite_by_hits(values[metric], labels)
    habit = f"gives one class to {favourite.share:.0%} of the other classes' images"
    if favourite.share >= NEARLY_ALWAYS:
        return Merit(rank=[], flaw=habit)

    uncounted = {}
    halfway_from_chance = (1 + 1 / max(labels.nunique(), 1)) / 2
    if counts_hits and favourite.share >= halfway_from_chance:
        uncounted[f"{habit}, so it was ranked without that class"] = labels == favourite.label
    if counts_hits and alerts.mean() >= NEARLY_ALWAYS:
        uncounted[f"raises an alert on {alerts.mean():.0%} of the images, so it was ranked without those"] = alerts
    if uncounted:
        score = mean(values[metric].mask(np.any(list(uncounted.values()), axis=0), 0))
    rank = [score, *_tie_breakers(evaluation, rows, means), clean_accuracy or 0.0]
    # Rounded, so that the order of a sum breaks no tie.
    return Merit(rank=[round(value, 12) for value in rank], flaw=", and ".join(uncounted))
