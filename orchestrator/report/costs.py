"""Accuracy against what it cost: a training's seconds and passes, and a certificate's passes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure

from orchestrator.report.curves import Headline
from orchestrator.report.estimates import Line, Series, grouped, short_names
from orchestrator.report.figures import SHAPES, Point, Trace, chart, scatter
from orchestrator.report.palette import Palette, best_of_each_hue
from orchestrator.report.plots import MOST_NAMES, Plot, charts, pages, shown_of, spread_out
from orchestrator.report.table import capital, slug
from orchestrator.report.tables import images_of
from orchestrator.store import layout
from orchestrator.store.steps import Manifest, Store
from tasks.core.arrays import from_npz

MOST_CONDITIONS = 3


def training_passes(store: Store, training: Manifest) -> float:
    """Measured, for all the images. A view that is trained on counts three, and a searched one counts one."""
    views = from_npz(store.read(training, layout.PICKS))["boxes"].shape[1]
    total = 0.0
    for point in store.table(training, layout.CURVES).to_pylist():
        trained = 0 if point["loss"] is None else views if point["phase"] == "masked" else 1
        total += point["images"] * (point["search_passes"] + 3 * trained)
    return total


def _against(headline: Headline, name: str, costs: dict[Line, float], label: str, against: str) -> Iterator[Plot]:
    """Past the legend's room, every line is still a point, but only its hue is named."""
    costed = [series for series in headline.estimates if series.line in costs]
    conditions = list(dict.fromkeys(series.condition for series in costed))
    shown, names = spread_out(conditions, MOST_CONDITIONS), headline.names(list(costs))
    if crowded := len(set(names.values())) > MOST_NAMES:
        names = {line: headline.palette.family(line) for line in costs}
    panels: dict[str, list[Trace]] = {}
    chosen = [series for series in costed if series.condition in shown]
    for (title, called), own in grouped(chosen, lambda s: (headline.panel(s.line, s.condition), names[s.line])).items():
        trace = headline.trace(called, [(costs[series.line], series) for series in own], joined=False)
        panels.setdefault(title, []).append(replace(trace, low=None, high=None) if crowded else trace)
    draw = partial(chart, x_label=label, y_label=headline.axis_label)
    caption = headline.caption(against, intervals=not crowded)
    left_out = shown_of(len(shown), len(conditions), "evaluations")
    return charts(slug(f"{headline.kind} {name}"), caption, panels, draw, headline.sign, left_out)


def training_cost_plots(headline: Headline) -> Iterator[Plot]:
    by_line = {series.line: series for series in headline.estimates}
    seconds = {line: mean for line, series in by_line.items() if (mean := series.training_mean("seconds"))}
    if len(seconds) < 2:
        return
    passes = {}
    for line in seconds:
        each = [
            training_passes(by_line[line].store, state.training) for state in by_line[line].states if state.training
        ]
        passes[line] = sum(each) / len(each)
    unit, divisor = ("millions", 1e6) if max(passes.values()) > 2e6 else ("thousands", 1e3)
    against = "the passes of the whole training (a searched view counts one, and a view trained on three)"
    scaled = {line: value / divisor for line, value in passes.items()}
    yield from _against(headline, "passes", scaled, f"Training passes ({unit})", against)
    unit, divisor = ("h", 3600) if max(seconds.values()) > 7200 else ("s", 1)
    scaled = {line: value / divisor for line, value in seconds.items()}
    yield from _against(headline, "cost", scaled, f"Training time ({unit})", "measured training time")


def _how(series: Series) -> str:
    return ", ".join([series.step.kind, *series.settings(("patch", "patches", "shape", "asked"))])


def _certified(series: Series) -> tuple[float, float, float] | None:
    """In percent, with its interval."""
    if (estimate := series.estimate(series.step.defence.metric) if series.step.defence else None) is None:
        return None
    return 100 * estimate.value, 100 * (estimate.low or 0), 100 * (estimate.high or 0)


def _draw_defences(page: dict[str, list[Series]], names: dict[Line, str], palette: Palette) -> Figure:
    panels = {
        promise: [
            Point(names[s.line], palette.hue(s.line), _how(s), s.step.defence.cost.of(s.views_an_image()), *percents)
            for s in own
            if s.step.defence and (percents := _certified(s))
        ]
        for promise, own in page.items()
    }
    return scatter(panels, "Passes an image", "Certified accuracy (%)")


def defence_plots(all_series: list[Series], palette: Palette) -> Iterator[Plot]:
    """For the series of all the kinds that declare `against_passes`: a panel for each promise."""
    values = {series: percents[0] for series in all_series if (percents := _certified(series))}
    for dataset, own in grouped(values, lambda series: series.line.dataset).items():
        by_line = grouped(own, lambda series: series.line)
        merits = {line: max(map(values.__getitem__, theirs)) for line, theirs in by_line.items()}
        lines = best_of_each_hue(merits, palette.hue, merits.__getitem__, MOST_NAMES)
        ways = spread_out(every_way := list(dict.fromkeys(map(_how, own))), len(SHAPES))
        notes = (
            shown_of(len(lines), len(merits), "lines, the best of each hue"),
            shown_of(len(ways), len(every_way), "defences"),
        )
        caption = (
            f"Certified accuracy, with 95% intervals, against the mean work of a certificate, on {images_of(own)}. "
            "A pass is the whole model on a whole image, and a view that drops tokens or shares blocks counts as its "
            "part of one. Double masking stops at the first wrong view, so a model that certifies less also costs less."
        )
        kept = [series for series in own if series.line in lines and _how(series) in ways]
        promises = grouped(kept, lambda series: capital(series.step.defence.promise if series.step.defence else ""))
        for page in pages(promises) if len(own) > 1 else ():
            draw = partial(_draw_defences, page, short_names(lines), palette)
            yield Plot(slug(f"defences {dataset}"), caption, draw, "defences", " ".join(filter(None, notes)))
