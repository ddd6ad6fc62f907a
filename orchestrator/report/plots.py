"""Which figures a sweep's results support. They go by what an evaluation declares, never by its kind."""

import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from orchestrator.report.estimates import Estimate, Line, Series, lines_of
from orchestrator.report.figures import Point, Trace, chart, gallery, heat_maps, scatter, told_apart
from orchestrator.report.formats import slug, titled
from orchestrator.report.tables import condition, grouped
from orchestrator.store import layout
from orchestrator.store.states import CellState
from orchestrator.store.steps import Manifest, Store
from tasks.core.arrays import from_npz
from tasks.core.pictures import picked_views
from tasks.evaluations.declarations import ARRAYS_FILE, EXAMPLES_FILE, Axis, Declarations, MaskMap, Metric

MOST_PANELS = 12
MOST_PICTURES = 12
_VALIDATED = {"clean_accuracy": "Holdout accuracy (%)", "certified_accuracy": "Holdout certified accuracy (%)"}
T = TypeVar("T")


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    content: Figure | Image.Image


def _trace(name: str, points: list[tuple[float, Estimate]], metric: Metric) -> Trace:
    points = sorted(points, key=lambda point: point[0])
    x, y = [x for x, _ in points], [metric.scale * estimate.value for _, estimate in points]
    low = [metric.scale * estimate.low for _, estimate in points if estimate.low is not None]
    high = [metric.scale * estimate.high for _, estimate in points if estimate.high is not None]
    return Trace(name, x, y, low, high) if len(low) == len(points) else Trace(name, x, y)


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _small(text: str) -> str:
    return text[:1].lower() + text[1:]


def _namer(lines: list[Line]) -> dict[Line, str]:
    """Names that show only what varies."""
    keys = [key for key in ("dataset", "model", "method") if len({getattr(line, key) for line in lines}) > 1]
    return {line: " ".join(getattr(line, key) for key in keys or ["model"]) for line in lines}


def pages(panels: dict[str, T]) -> Iterator[dict[str, T]]:
    items = list(panels.items())
    return (dict(items[start : start + MOST_PANELS]) for start in range(0, len(items), MOST_PANELS))


@dataclass(frozen=True)
class _Headline:
    """The first metric of one kind of evaluation, with the series that have it."""

    kind: str
    name: str
    metric: Metric
    estimates: dict[Series, Estimate]

    @property
    def axis_label(self) -> str:
        return _capital(titled(self.metric))

    def caption(self, against: str) -> str:
        return f"{self.kind}: {self.metric.label} against {against}{', with 95% intervals' * self.metric.hits}."


def _cost(headline: _Headline) -> Iterator[Plot]:
    panels: dict[str, list[Trace]] = {}
    times = {series: seconds for series in headline.estimates if (seconds := series.training_mean("seconds"))}
    unit, divisor = ("h", 3600) if max(times.values(), default=0) > 7200 else ("s", 1)
    for series, seconds in times.items():
        title = f"{series.line.dataset}, {series.line.model}\n{condition(series)}"
        point = seconds / divisor, headline.estimates[series]
        panels.setdefault(title, []).append(_trace(series.line.method, [point], headline.metric))
    for page in pages(panels):
        figure = chart(page, f"Training time ({unit})", headline.axis_label)
        yield Plot(slug(f"{headline.kind} cost"), headline.caption("measured training time"), figure)


def _without(series: Series, settings: Collection[str]) -> str:
    """The condition without the settings that run along an axis."""
    return ", ".join([series.line.dataset, *series.settings(settings)])


def _curves(headline: _Headline, usable: list[Series], setting: str, axis: Axis) -> Iterator[Plot]:
    def trace(name: str, own: list[Series]) -> Trace:
        points = [(axis.scale * series.step.columns[setting], headline.estimates[series]) for series in own]
        return _trace(name, points, headline.metric)

    names, panels = _namer([series.line for series in usable]), {}
    for title, group in grouped(usable, lambda series: _without(series, [setting])).items():
        traces = [trace(names[line], own) for line, own in grouped(group, lambda series: series.line).items()]
        if any(len(trace.x) > 1 for trace in traces):
            panels[title] = traces
    for page in pages(panels):
        figure = chart(page, _capital(titled(axis)), headline.axis_label)
        yield Plot(slug(f"{headline.kind} {headline.name}"), headline.caption(_small(axis.label)), figure)


def _heat_maps(headline: _Headline, usable: list[Series], axes: dict[str, Axis]) -> Iterator[Plot]:
    (row, down), (column, across) = axes.items()
    names, panels = _namer([series.line for series in usable]), {}
    for title, group in grouped(usable, lambda series: f"{names[series.line]}\n{_without(series, axes)}").items():
        values = {(s.step.columns[row], s.step.columns[column]): headline.estimates[s].value for s in group}
        frame = pd.Series(values).unstack()
        panels[title] = (
            headline.metric.scale * frame.to_numpy(),
            [f"{down.scale * level:g}" for level in frame.index],
            [f"{across.scale * level:g}" for level in frame.columns],
        )
    caption = f"{headline.kind}: {headline.metric.label} by {_small(down.label)} and {_small(across.label)}."
    for page in pages(panels):
        figure = heat_maps(page, _capital(titled(across)), _capital(titled(down)), headline.axis_label)
        yield Plot(slug(f"{headline.kind} {row}s"), caption, figure)


def _along_axes(headline: _Headline, declared: Declarations) -> Iterator[Plot]:
    def set_axes(series: Series) -> tuple[str, ...]:
        return tuple(key for key in declared.axes if isinstance(series.step.columns.get(key), int | float))

    for keys, usable in grouped(headline.estimates, set_axes).items():
        if len(keys) == 2:
            yield from _heat_maps(
                headline, usable, {key: (declared.axes | declared.heat_map_axes)[key] for key in keys}
            )
        else:
            for key in keys:
                yield from _curves(headline, usable, key, declared.axes[key])


def _mask_shares(series: Series, declared: Declarations) -> tuple[MaskMap, np.ndarray] | None:
    """The first declared map that the series has, and its percentages [rows, columns]."""
    saved = [
        (from_npz(series.store.read(manifest, ARRAYS_FILE)), max(metric["n"] for metric in manifest.result["metrics"]))
        for manifest in series.manifests.values()
        if ARRAYS_FILE in manifest.files and manifest.result["metrics"]
    ]
    for one in declared.mask_maps:
        if saved and all(one.array in arrays for arrays, _ in saved):
            shares = np.mean([arrays[one.array] / images for arrays, images in saved], axis=0)
            return one, 100 * shares.mean(axis=tuple(range(2, shares.ndim)))
    return None


def _mask_maps(all_series: list[Series], declared: Declarations) -> Iterator[Plot]:
    names = _namer([series.line for series in all_series if series.manifests])
    for title, group in grouped(all_series, condition).items() if declared.mask_maps else ():
        maps = {names[series.line]: found for series in group if (found := _mask_shares(series, declared))}
        panels = {
            name: (shares, [str(n + 1) for n in range(shares.shape[0])], [str(n + 1) for n in range(shares.shape[1])])
            for name, (_, shares) in maps.items()
        }
        for page in pages(panels):
            about = maps[next(iter(page))][0]
            figure = heat_maps(page, "Mask column", "Mask row", f"{about.scale} (%)")
            yield Plot(slug(f"failures {title}"), f"{about.heading} at {title}: {about.caption}.", figure)


def _pictures(all_series: list[Series]) -> Iterator[Plot]:
    """Pictures that a step made, for its first seed; of the example inputs, only those of the middle level."""
    done = [series for series in all_series if series.manifests]
    found = [(s, name) for s in done for name in next(iter(s.manifests.values())).files if name.endswith(".png")]
    examples = [(s, name) for s, name in found if name == EXAMPLES_FILE and s.line == found[0][0].line]
    for series, name in [pair for pair in found if pair[1] != EXAMPLES_FILE][:MOST_PICTURES] + examples[
        len(examples) // 2 :
    ][:1]:
        data = series.store.read(next(iter(series.manifests.values())), name)
        what = "inputs as the model saw them" if name == EXAMPLES_FILE else name.removesuffix(".png")
        line = series.line
        caption = f"{series.step.title}, {line.dataset} {line.model} {line.method}: {what}."
        yield Plot(slug(f"{series.step.title} {line.model} {name[:-4]}"), caption, Image.open(io.BytesIO(data)))


def plots_for(all_series: list[Series], declared: Declarations) -> Iterator[Plot]:
    """For the series of one kind of evaluation."""
    for name in declared.in_order(metric for series in all_series for metric in series.metrics)[:1]:
        estimates = {series: estimate for series in all_series if (estimate := series.estimate(name))}
        headline = _Headline(all_series[0].step.kind, name, declared.metric(name), estimates)
        yield from _cost(headline) if declared.against_cost else ()
        yield from _along_axes(headline, declared)
    yield from _mask_maps(all_series, declared)
    yield from _pictures(all_series)


def _defence_panels(all_series: list[Series]) -> dict[str, list[Point]]:
    """Of one data set: a panel for each promise."""
    names, panels = _namer([series.line for series in all_series]), dict[str, list[Point]]()
    for series in all_series:
        if (defence := series.step.defence) and (estimate := series.estimate(defence.metric)):
            how = ", ".join([series.step.kind, *series.settings(("patch", "patches", "shape", "asked"))])
            percents = (100 * (share or 0) for share in (estimate.value, estimate.low, estimate.high))
            point = Point(names[series.line], how, defence.cost.of(series.views_an_image()), *percents)
            panels.setdefault(_capital(defence.promise), []).append(point)
    return panels


def defence_plots(all_series: list[Series]) -> Iterator[Plot]:
    """For the series of all the kinds that declare `against_passes`."""
    for dataset, own in grouped(all_series, lambda series: series.line.dataset).items():
        caption = (
            f"{dataset}: certified accuracy, with 95% intervals, against the mean work of a certificate. A pass is the "
            "whole model on a whole image, and a view that drops tokens or shares blocks counts as its part of one. "
            "Double masking stops at the first wrong view, so a model that certifies less also costs less."
        )
        for panels in pages(_defence_panels(own)) if len(own) > 1 else ():
            for part in told_apart(panels):
                yield Plot(
                    slug(f"defences {dataset}"), caption, scatter(part, "Passes an image", "Certified accuracy (%)")
                )


def _certified_by(store: Store, training: Manifest) -> set[str]:
    curve = store.table(training, layout.CURVES)
    return set(curve["certified_by"].drop_null().to_pylist()) if "certified_by" in curve.column_names else set()


def training_plots(store: Store, states: list[CellState]) -> Iterator[Plot]:
    trained = [(line, state.training) for line, state in zip(lines_of(states), states, strict=True) if state.training]
    for (dataset, model), group in grouped(trained, lambda pair: (pair[0].dataset, pair[0].model)).items():
        panels: dict[str, list[Trace]] = {"Training loss": [], "Training accuracy (%)": []}
        columns: list[tuple[str, np.ndarray]] = []
        for line, runs in grouped(group, lambda pair: pair[0]).items():
            curves = pd.concat(store.table(manifest, layout.CURVES).to_pandas() for _, manifest in runs)
            mean = curves.dropna(subset="loss").groupby("epoch")[["loss", "accuracy"]].mean()
            panels["Training loss"].append(Trace(line.method, list(mean.index), list(mean["loss"])))
            panels["Training accuracy (%)"].append(Trace(line.method, list(mean.index), list(100 * mean["accuracy"])))
            for key, title in _VALIDATED.items():
                if key in curves and len(held := curves.dropna(subset=key).groupby("epoch")[key].mean()):
                    panels.setdefault(title, []).append(Trace(line.method, list(held.index), list(100 * held)))
            picks = from_npz(store.read(runs[0][1], layout.PICKS))
            columns = columns or [("image", picks["images"][:4])]
            views = list(picked_views(picks["images"][:4], picks["boxes"][:4])) if picks["boxes"].shape[2] else []
            title = line.method.replace(" ", "\n")
            columns += [(title + (f"\nview {n}" if len(views) > 1 else ""), view) for n, view in enumerate(views, 1)]
        caption = f"{dataset}, {model}: loss and accuracy on the views trained on, averaged over seeds."
        titles = {title for _, manifest in group for title in _certified_by(store, manifest)}
        caption += f" The holdout's panels are of a part of it, under {' and '.join(sorted(titles))}." * bool(titles)
        yield Plot(slug(f"curves {dataset} {model}"), caption, chart(panels, "Epoch", None, markers=False))
        if len(columns) > 1:
            caption = f"{dataset}, {model}: the masks that each strategy picks for the same images, once trained."
            yield Plot(slug(f"masks {dataset} {model}"), caption, gallery(columns[:36]))
