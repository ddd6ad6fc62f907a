"""An evaluation's headline metric against each numeric setting that varies, its own or the training's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orchestrator.report.estimates import Estimate, Line, Series, grouped, short_names
from orchestrator.report.figures import Trace, chart, heat_maps
from orchestrator.report.palette import Palette
from orchestrator.report.plots import Plot, charts, pages
from orchestrator.report.table import capital, slug, small, titled
from orchestrator.report.tables import images_of
from orchestrator.results.series import progressions
from tasks.evaluations.axes import axis_of, levels_in, settings_in
from tasks.evaluations.declarations import Axis, Declarations, Metric

Points = list[tuple[float, Series]]


@dataclass(frozen=True)
class Headline:
    """The first metric of one kind of evaluation, with the series that have it."""

    kind: str
    name: str
    metric: Metric
    estimates: dict[Series, Estimate]
    palette: Palette
    by_model: bool
    """Each model has panels of its own, since strategies vary within it."""

    @classmethod
    def of(cls, all_series: list[Series], declared: Declarations, palette: Palette) -> "Headline | None":
        if not (metrics := declared.in_order(metric for series in all_series for metric in series.metrics)):
            return None
        name, lines = metrics[0], {series.line for series in all_series}
        estimates = {series: estimate for series in all_series if (estimate := series.estimate(name))}
        by_model = any(
            len(own) > 1 for own in grouped(lines, lambda line: (line.sweep, line.dataset, line.model)).values()
        )
        return cls(all_series[0].step.kind, name, declared.metric(name), estimates, palette, by_model)

    @property
    def axis_label(self) -> str:
        return capital(titled(self.metric))

    @property
    def sign(self) -> int:
        return -1 if self.metric.better == "lower" else 1

    @cached_property
    def _datasets_and_models(self) -> tuple[set[str], set[str]]:
        return {series.line.dataset for series in self.estimates}, {series.line.model for series in self.estimates}

    @cached_property
    def subject(self) -> str:
        """For captions: the metric, with any model that all have, and the images."""
        models = self._datasets_and_models[1]
        whose = f" of {min(models)}" * (len(models) == 1)
        return f"{capital(self.metric.label)} ({self.kind}){whose} on {images_of(list(self.estimates))}"

    def caption(self, against: str, intervals: bool = True) -> str:
        return f"{self.subject}, against {against}{', with 95% intervals' * (intervals and self.metric.hits)}."

    def panel(self, line: Line, condition: str) -> str:
        """Its title, which leaves out what the caption says."""
        datasets, models = self._datasets_and_models
        words = [line.dataset] * (len(datasets) > 1) + [line.model] * (self.by_model and len(models) > 1)
        return ", ".join(filter(None, (*words, condition)))

    def names(self, lines: list[Line]) -> dict[Line, str]:
        """Within a panel."""
        return short_names(lines, ("sweep", "method") if self.by_model else ("sweep", "model", "method"))

    def trace(self, name: str, points: Points, joined: bool = True) -> Trace:
        points = sorted(points, key=lambda point: point[0])
        estimates, scale = [self.estimates[series] for _, series in points], self.metric.scale
        trace = Trace(
            name,
            self.palette.hue(points[0][1].line),
            [x for x, _ in points],
            [scale * e.value for e in estimates],
            joined=joined,
        )
        low, high = (
            [scale * e.low for e in estimates if e.low is not None],
            [scale * e.high for e in estimates if e.high is not None],
        )
        return replace(trace, low=low, high=high) if len(low) == len(points) else trace

    def merits(self) -> dict[Line, float]:
        """Each line's mean over its evaluations, with the higher the better."""
        by_line = grouped(self.estimates, lambda series: series.line)
        return {line: self.sign * sum(self.estimates[s].value for s in own) / len(own) for line, own in by_line.items()}


def _curve_charts(headline: Headline, name: str, axis: Axis, curves: dict[tuple[Line, str], Points]) -> Iterator[Plot]:
    """`curves` has the points of each line under each condition."""
    names, panels = headline.names([line for line, _ in curves]), dict[str, list[Trace]]()
    for (line, condition), points in curves.items():
        scaled = [(axis.scale * level, series) for level, series in points]
        panels.setdefault(headline.panel(line, condition), []).append(headline.trace(names[line], scaled))
    panels = {title: traces for title, traces in panels.items() if any(len(trace.x) > 1 for trace in traces)}
    draw = partial(chart, x_label=capital(titled(axis)), y_label=headline.axis_label, levels=True)
    return charts(slug(name), headline.caption(small(axis.label)), panels, draw, headline.sign)


def _along_its_own(headline: Headline, declared: Declarations) -> Iterator[Plot]:
    by_step = grouped(headline.estimates, lambda series: (series.step.title, series.condition))
    steps = {id(own[0].step): own for own in by_step.values()}
    found = grouped(progressions(own[0].step for own in steps.values()), lambda one: one.setting)
    for setting, own in found.items():
        curves: dict[tuple[Line, str], Points] = {}
        for one in own:
            for level, step in one.steps.items():
                for series in steps[id(step)]:
                    curves.setdefault((series.line, ", ".join(one.words)), []).append((level, series))
        name = f"{headline.kind} {headline.name}" + f" by {setting}" * (list(declared.axes) != [setting])
        yield from _curve_charts(headline, name, axis_of(setting, declared), curves)


def _along_the_trainings(headline: Headline) -> Iterator[Plot]:
    recipes = {series.line: series.states[0].record.train for series in headline.estimates}
    levels, settings = ({line: read(train) for line, train in recipes.items()} for read in (levels_in, settings_in))
    varying = {
        line: keys
        for own in grouped(recipes, lambda line: replace(line, variant="")).values()
        for keys in [[key for key in settings[own[0]] if len({repr(settings[one].get(key)) for one in own}) > 1]]
        for line in own
    }
    for setting in dict.fromkeys(key for keys in varying.values() for key in keys):
        rest = {
            line: replace(line, variant=" ".join(f"{key}={settings[line].get(key)}" for key in keys if key != setting))
            for line, keys in varying.items()
            if setting in levels[line]
        }
        curves: dict[tuple[Line, str], Points] = {}
        for series in (series for series in headline.estimates if series.line in rest):
            curves.setdefault((rest[series.line], series.condition), []).append((levels[series.line][setting], series))
        axis = axis_of(setting)
        axis = replace(axis, label=f"{axis.label} in training") if setting == "patch" else axis
        yield from _curve_charts(headline, f"{headline.kind} {headline.name} by train {setting}", axis, curves)


def _heat_map(
    headline: Headline, group: list[Series], axes: dict[str, Axis]
) -> tuple[np.ndarray, list[str], list[str]]:
    (row, down), (column, across) = axes.items()
    values = {(s.step.columns[row], s.step.columns[column]): headline.estimates[s].value for s in group}
    frame = pd.Series(values).unstack()
    return (
        headline.metric.scale * frame.to_numpy(),
        [f"{down.scale * level:g}" for level in frame.index],
        [f"{across.scale * level:g}" for level in frame.columns],
    )


def _heat_maps(headline: Headline, declared: Declarations) -> Iterator[Plot]:
    """Where two declared axes are set."""

    def set_axes(series: Series) -> tuple[str, ...]:
        return tuple(key for key in declared.axes if isinstance(series.step.columns.get(key), int | float))

    def draw(page: dict[str, list[Series]], axes: dict[str, Axis]) -> Figure:
        down, across = (capital(titled(axis)) for axis in axes.values())
        panels = {title: _heat_map(headline, group, axes) for title, group in page.items()}
        return heat_maps(panels, across, down, headline.axis_label)

    for keys, usable in grouped(headline.estimates, set_axes).items():
        if len(keys) == 2:
            axes = {key: (declared.axes | declared.heat_map_axes)[key] for key in keys}
            names = short_names([series.line for series in usable])
            titles = {series: f"{names[series.line]}\n{', '.join(series.settings(keys))}" for series in usable}
            panels = grouped(usable, titles.__getitem__)
            against = " and ".join(small(axis.label) for axis in axes.values())
            caption = f"{headline.subject}, by {against}."
            yield from (
                Plot(slug(f"{headline.kind} {keys[0]}s"), caption, partial(draw, page, axes)) for page in pages(panels)
            )


def curve_plots(headline: Headline, declared: Declarations) -> Iterator[Plot]:
    yield from _heat_maps(headline, declared)
    yield from _along_its_own(headline, declared)
    yield from _along_the_trainings(headline)
