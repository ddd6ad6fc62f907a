"""Which figures a sweep's results support. They go by the columns and files that a step has, not by its kind."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from orchestrator.report.estimates import Estimate, Line, Series, lines_of
from orchestrator.report.figures import Trace, chart, gallery, heat_maps
from orchestrator.report.formats import slug
from orchestrator.report.tables import condition, grouped
from orchestrator.store.steps import Store
from orchestrator.sweep_map import CellState
from tasks.pictures import from_npz, picked_views

MOST_PANELS = 12
MOST_PICTURES = 12


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    content: Figure | Image.Image


def _trace(name: str, points: list[tuple[float, Estimate]]) -> Trace:
    points = sorted(points, key=lambda point: point[0])
    y, low, high = ([100 * getattr(estimate, key) for _, estimate in points] for key in ("value", "low", "high"))
    return Trace(name, [x for x, _ in points], y, low, high)


def _namer(lines: list[Line]) -> dict[Line, str]:
    """Names that show only what varies."""
    keys = [key for key in ("dataset", "model", "method") if len({getattr(line, key) for line in lines}) > 1]
    return {line: " ".join(getattr(line, key) for key in keys or ["model"]) for line in lines}


def _pages(panels: dict[str, object]) -> Iterator[dict]:
    items = list(panels.items())
    return (dict(items[start : start + MOST_PANELS]) for start in range(0, len(items), MOST_PANELS))


def _cost(all_series: list[Series]) -> Iterator[Plot]:
    panels: dict[str, list[Trace]] = {}
    points = [
        (s, seconds, e)
        for s in all_series
        if (seconds := s.training_mean("seconds")) and (e := s.estimate("certified_accuracy"))
    ]
    unit, divisor = ("h", 3600) if max((seconds for _, seconds, _ in points), default=0) > 7200 else ("s", 1)
    for series, seconds, estimate in points:
        title = f"{series.line.dataset}, {series.line.model}\n{condition(series)}"
        panels.setdefault(title, []).append(_trace(series.line.method, [(seconds / divisor, estimate)]))
    for page in _pages(dict(panels)):
        caption = "Certified accuracy against measured training time, with 95% intervals."
        yield Plot(
            slug(f"{all_series[0].step.kind} cost"),
            caption,
            chart(page, f"Training time ({unit})", "Certified accuracy (%)"),
        )


def _without(series: Series, *keys: str) -> str:
    """The condition without the settings that run along an axis."""
    kept = [
        p
        for p in series.settings
        if not ("drop" in keys and p.endswith("%")) and not any(p.startswith(f"{key} ") for key in keys)
    ]
    return ", ".join([series.line.dataset, *kept])


def _information_loss(all_series: list[Series]) -> Iterator[Plot]:
    usable = [
        s
        for s in all_series
        if s.step.columns.get("drop") is not None and s.step.columns.get("site") is None and s.estimate("accuracy")
    ]
    names, panels = _namer([series.line for series in usable]), {}
    for title, group in grouped(usable, lambda series: _without(series, "drop")).items():
        traces = [
            _trace(names[line], [(100 * s.step.columns["drop"], e) for s in own if (e := s.estimate("accuracy"))])
            for line, own in grouped(group, lambda series: series.line).items()
        ]
        if any(len(trace.x) > 1 for trace in traces):
            panels[title] = traces
    for page in _pages(dict(panels)):
        kind = usable[0].step.kind
        x_label = "Attention mass dropped (%)" if "area_dropped" in usable[0].metrics else "Information lost (%)"
        yield Plot(
            slug(f"{kind} accuracy"),
            f"{kind}: accuracy against information lost, with 95% intervals.",
            chart(page, x_label, "Top-1 accuracy (%)"),
        )


def _sites(all_series: list[Series]) -> Iterator[Plot]:
    usable = [s for s in all_series if s.step.columns.get("site") is not None and s.estimate("accuracy")]
    names, panels = _namer([series.line for series in usable]), {}
    for title, group in grouped(usable, lambda s: f"{names[s.line]}\n{_without(s, 'drop', 'site')}").items():
        values = [
            (s.step.columns["site"], s.step.columns["drop"], 100 * e.value)
            for s in group
            if (e := s.estimate("accuracy"))
        ]
        frame = pd.DataFrame(values, columns=["site", "drop", "value"]).pivot(
            index="site", columns="drop", values="value"
        )
        panels[title] = (
            frame.to_numpy(),
            [str(site) for site in frame.index],
            [f"{100 * drop:g}" for drop in frame.columns],
        )
    for page in _pages(dict(panels)):
        figure = heat_maps(page, "Features dropped (%)", "Site", "Top-1 accuracy (%)")
        yield Plot(slug(f"{usable[0].step.kind} sites"), "Accuracy when features are dropped at each site.", figure)


def _failure_shares(series: Series) -> np.ndarray | None:
    """[rows, columns] by mask. Early exit would bias a map of pairs, so then it is of one-mask views."""
    maps = []
    for manifest in series.manifests.values():
        images = manifest.result["metrics"][0]["n"]
        arrays = from_npz(series.store.read(manifest, "arrays.npz")) if "arrays.npz" in manifest.files else {}
        if "wrong_pairs" in arrays:
            maps.append(arrays["wrong_pairs"].mean(axis=(2, 3)) / images)
        elif "wrong_masks" in arrays:
            maps.append(arrays["wrong_masks"] / images)
    return 100 * np.mean(maps, axis=0) if maps else None


def _failures(all_series: list[Series]) -> Iterator[Plot]:
    usable = [series for series in all_series if "certified_accuracy" in series.metrics]
    names = _namer([series.line for series in usable])
    for title, group in grouped(usable, condition).items():
        maps = {names[series.line]: shares for series in group if (shares := _failure_shares(series)) is not None}
        panels = {name: (m, *([str(i + 1) for i in range(side)] for side in m.shape)) for name, m in maps.items()}
        if group[0].step.columns.get("exhaustive"):
            what = "the share of wrong predictions over all pairs that hold the mask at each position"
        else:
            what = "the share of images misclassified under the one mask at each position (exhaustive: true maps pairs)"
        for page in _pages(dict(panels)):
            figure = heat_maps(page, "Mask column", "Mask row", "Wrong views (%)")
            yield Plot(slug(f"failures {title}"), f"Where certificates fail at {title}: {what}.", figure)


def _pictures(all_series: list[Series]) -> Iterator[Plot]:
    """Pictures that a step made, for its first seed; of the example inputs, only those of the middle level."""
    done = [series for series in all_series if series.manifests]
    found = [(s, name) for s in done for name in next(iter(s.manifests.values())).files if name.endswith(".png")]
    examples = [(s, name) for s, name in found if name == "examples.png" and s.line == found[0][0].line]
    for series, name in [pair for pair in found if pair[1] != "examples.png"][:MOST_PICTURES] + examples[
        len(examples) // 2 :
    ][:1]:
        data = series.store.read(next(iter(series.manifests.values())), name)
        what = "inputs as the model saw them" if name == "examples.png" else name.removesuffix(".png")
        line = series.line
        caption = f"{series.step.title}, {line.dataset} {line.model} {line.method}: {what}."
        yield Plot(slug(f"{series.step.title} {line.model} {name[:-4]}"), caption, Image.open(io.BytesIO(data)))


def plots_for(all_series: list[Series]) -> Iterator[Plot]:
    """For the series of one kind of evaluation."""
    for plots in (_cost, _information_loss, _sites, _failures, _pictures):
        yield from plots(all_series)


def training_plots(store: Store, states: list[CellState]) -> Iterator[Plot]:
    trained = [(line, state.training) for line, state in zip(lines_of(states), states, strict=True) if state.training]
    for (dataset, model), group in grouped(trained, lambda pair: (pair[0].dataset, pair[0].model)).items():
        panels: dict[str, list[Trace]] = {"Training loss": [], "Training accuracy (%)": []}
        columns: list[tuple[str, np.ndarray]] = []
        for line, runs in grouped(group, lambda pair: pair[0]).items():
            curves = pd.concat(store.table(manifest, "curves.parquet").to_pandas() for _, manifest in runs)
            mean = curves.dropna(subset="loss").groupby("epoch")[["loss", "accuracy"]].mean()
            panels["Training loss"].append(Trace(line.method, list(mean.index), list(mean["loss"])))
            panels["Training accuracy (%)"].append(Trace(line.method, list(mean.index), list(100 * mean["accuracy"])))
            picks = from_npz(store.read(runs[0][1], "picks.npz"))
            columns = columns or [("image", picks["images"][:4])]
            views = list(picked_views(picks["images"][:4], picks["boxes"][:4])) if picks["boxes"].shape[2] else []
            title = line.method.replace(" ", "\n")
            columns += [(title + (f"\nview {n}" if len(views) > 1 else ""), view) for n, view in enumerate(views, 1)]
        caption = f"{dataset}, {model}: loss and accuracy on the views trained on, averaged over seeds."
        yield Plot(slug(f"curves {dataset} {model}"), caption, chart(panels, "Epoch", None, markers=False))
        if len(columns) > 1:
            caption = f"{dataset}, {model}: the masks that each strategy picks for the same images, once trained."
            yield Plot(slug(f"masks {dataset} {model}"), caption, gallery(columns[:36]))
