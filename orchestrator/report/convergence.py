"""Plots an attack's success against its steps or queries, which shows whether it had converged when it stopped."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from orchestrator.report.captions import describe_images
from orchestrator.report.charts import Trace, line_chart
from orchestrator.report.configurations import short_names
from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.headline import Headline
from orchestrator.report.plots import Plot, chart_plots
from orchestrator.report.wording import lower_first, slug
from orchestrator.store import layout
from orchestrator.store.steps import Manifest
from tasks.evaluations.declarations import Convergence

POINTS = 80
SMOOTHED_SHARE = 0.04
"""A curve that was recorded batch by batch is averaged over this share of its steps."""


def _success_by_work(result: PooledResult, manifest: Manifest, declared: Convergence) -> pd.Series | None:
    """Return one seed's share of successes, indexed by the work done so far. It is None if that was not recorded."""
    if declared.array:
        shares = result.arrays_of(manifest).get(declared.array)
        if shares is None:
            return None
        window = max(round(SMOOTHED_SHARE * len(shares)), 1)
        return pd.Series(shares, np.arange(1, len(shares) + 1)).rolling(window, min_periods=1).mean()
    if declared.metric not in manifest.metrics:
        return None
    rows = result.store.table(manifest, layout.ROWS).select(["image", declared.column]).to_pandas().set_index("image")
    successes = result.scores_of(manifest)[declared.metric].dropna()
    return successes.groupby(rows[declared.column].reindex(successes.index)).sum().cumsum() / len(successes)


def _mean_over_seeds(curves: list[pd.Series], work: np.ndarray) -> np.ndarray:
    """Return the mean share of successes after each amount of work. A curve stays level after its last point."""
    return np.asarray(np.mean([curve.asof(work.astype(curve.index.dtype)).fillna(0) for curve in curves], axis=0))


def convergence_plots(headline: Headline) -> Iterator[Plot]:
    """Yield a chart of success against work for each setting of an attack, with a curve for each model and defence."""
    declared = headline.declared.convergence
    if declared is None:
        return
    curves = {}
    for result in headline.estimates:
        found = [_success_by_work(result, manifest, declared) for manifest in result.manifests.values()]
        recorded = [curve for curve in found if curve is not None and len(curve)]
        if len(recorded) == len(found):
            curves[result] = recorded
    for words, results in grouped(curves, lambda result: ", ".join(result.column_words())).items():
        most_work = max(max(curve.index[-1] for result in results for curve in curves[result]), 2)
        work = np.unique(np.geomspace(1, most_work, POINTS).round())
        names = short_names([result.config for result in results])
        panels: dict[str, list[Trace]] = {}
        for result in results:
            shares = 100 * _mean_over_seeds(curves[result], work)
            row = result.evaluation.row
            trace = Trace(names[result.config], headline.palette.hue(result.config), list(work), list(shares))
            panels.setdefault(f"{row.heading}: {result.row_name}" if row else "", []).append(trace)
        caption = (
            f"Success of the {results[0].evaluation_name} ({words}) on {describe_images(results)}, against "
            f"{lower_first(declared.axis)}. {declared.caption}"
        )
        draw = partial(
            line_chart, x_label=declared.axis, y_label=f"{declared.measure} (%)", x_is_setting=True, markers=False
        )
        first = results[0]
        settings = [part.text for part in first.evaluation.parts if part.setting not in first.row_settings]
        meaning = first.evaluation.row.meaning if first.evaluation.row else ""
        yield from chart_plots(
            slug(" ".join([headline.kind, "success", *settings, meaning])), caption, panels, draw, sign=-1
        )
