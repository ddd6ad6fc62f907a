"""Plots an evaluation's main metric against each numeric setting that varies, in the evaluation or in the training."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from orchestrator.report.charts import HeatMap, Trace, heat_maps, line_chart
from orchestrator.report.configurations import Configuration, short_names
from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.headline import Headline, Points
from orchestrator.report.plots import Plot, chart_plots, split_panels
from orchestrator.report.wording import label_with_unit, lower_first, slug, upper_first
from orchestrator.results.series import Progression, progressions
from orchestrator.store.sweep_map import ARGS_PREFIX
from tasks.evaluations.axes import levels_in
from tasks.evaluations.declarations import Axis, Declarations
from tasks.evaluations.phrases import figure_axis, phrase

Curves = dict[tuple[Configuration, str], Points]
"""The points of each curve, by its configuration and a label for the evaluation settings that are held fixed."""


def _with_companions(headline: Headline, points: Points) -> list[Trace]:
    """Return a curve of the main metric, and one for each metric that is declared to stand beside it."""
    declared = headline.declared
    traces = []
    for hue, name in enumerate((headline.name, *declared.beside_headline)):
        estimates = {result: estimate for _, result in points if (estimate := result.estimate(name))}
        if len(estimates) == len(points):
            label = declared.side_by_side.get(name, upper_first(declared.metric(name).label))
            traces.append(replace(replace(headline, estimates=estimates).trace(label, points), hue=hue))
    return traces


def _curve_charts(headline: Headline, name: str, axis: Axis, curves: Curves) -> Iterator[Plot]:
    """Yield line charts of the main metric against the numeric setting that `axis` describes.

    A panel is left out if none of its curves has more than one point.
    """
    names = headline.legend_names([config for config, _ in curves])
    panels: dict[str, list[Trace]] = {}
    for (config, settings_label), points in curves.items():
        scaled = [(axis.scale * level, result) for level, result in points]
        title = headline.panel_title(config, settings_label)
        if headline.declared.beside_headline:
            panels[f"{names[config]}\n{title}".strip()] = _with_companions(headline, scaled)
        else:
            panels.setdefault(title, []).append(headline.trace(names[config], scaled))
    panels = {title: traces for title, traces in panels.items() if any(len(trace.x) > 1 for trace in traces)}
    x_label = upper_first(label_with_unit(axis))
    y_label = "Accuracy (%)" if headline.declared.beside_headline else headline.axis_label
    draw = partial(line_chart, x_label=x_label, y_label=y_label, x_is_setting=True)
    return chart_plots(slug(name), headline.caption(lower_first(axis.label)), panels, draw, headline.sign)


def _curve_label(progression: Progression, result: PooledResult) -> str:
    """Put the settings that are held fixed along a curve into a paper's words."""
    phrases = {part.text: phrase(part) for part in result.evaluation.parts}
    return ", ".join(phrases.get(word, word) for word in progression.words)


def _evaluation_setting_plots(headline: Headline, declared: Declarations) -> Iterator[Plot]:
    """Yield charts of the main metric against each of the evaluation's own numeric settings that varies."""
    groups = grouped(headline.estimates, lambda result: (result.evaluation.title, result.settings_label)).values()
    # The first evaluation of each group stands for the group. It is not hashable, so it is looked up by identity.
    group_of = {id(group[0].evaluation): group for group in groups}
    found = progressions(group[0].evaluation for group in groups)
    for setting, along_setting in grouped(found, lambda progression: progression.setting).items():
        curves: Curves = {}
        for progression in along_setting:
            for level, evaluation in progression.steps.items():
                for result in group_of[id(evaluation)]:
                    curves.setdefault((result.config, _curve_label(progression, result)), []).append((level, result))
        name = f"{headline.kind} {headline.name}"
        if list(declared.axes) != [setting]:
            name += f" by {setting}"
        yield from _curve_charts(headline, name, figure_axis(setting, declared), curves)


def _training_setting_plots(headline: Headline) -> Iterator[Plot]:
    """Yield charts of the main metric against each swept number of the training, the strategy or the model."""
    levels = {result.config: levels_in(result.states[0].record.settings) for result in headline.estimates}
    for key in dict.fromkeys(setting.key for config in levels for setting in config.varied):
        curves: Curves = {}
        for result in headline.estimates:
            config = result.config
            if key in levels[config]:
                # Configurations that differ only in this setting lie on one curve, named by their other settings.
                others = replace(config, varied=tuple(setting for setting in config.varied if setting.key != key))
                curves.setdefault((others, result.settings_label), []).append((levels[config][key], result))
        name = key if key.startswith(ARGS_PREFIX) else f"train {key}"
        yield from _curve_charts(headline, f"{headline.kind} {headline.name} by {name}", figure_axis(key), curves)


def _heat_map(headline: Headline, results: list[PooledResult], axes: dict[str, Axis]) -> HeatMap:
    (row_key, row_axis), (column_key, column_axis) = axes.items()
    values = {
        (result.evaluation.columns[row_key], result.evaluation.columns[column_key]): headline.estimates[result].value
        for result in results
    }
    frame = pd.Series(values).unstack()
    return HeatMap(
        headline.metric.scale * frame.to_numpy(),
        [f"{row_axis.scale * level:g}" for level in frame.index],
        [f"{column_axis.scale * level:g}" for level in frame.columns],
    )


def _draw_heat_maps(headline: Headline, panels: dict[str, list[PooledResult]], axes: dict[str, Axis]) -> Figure:
    y_label, x_label = (upper_first(label_with_unit(axis)) for axis in axes.values())
    maps = {title: _heat_map(headline, results, axes) for title, results in panels.items()}
    return heat_maps(maps, x_label, y_label, headline.axis_label)


def _heat_map_plots(headline: Headline, declared: Declarations) -> Iterator[Plot]:
    """Yield heat maps of the main metric against two numeric settings of an evaluation.

    Each kind of evaluation declares which of its settings can be a chart's axis. A result is drawn only if it has a
    number for exactly two of those.
    """

    def axes_set(result: PooledResult) -> tuple[str, ...]:
        return tuple(key for key in declared.axes if isinstance(result.evaluation.columns.get(key), int | float))

    for keys, results in grouped(headline.estimates, axes_set).items():
        if len(keys) != 2:
            continue
        axes = {key: (declared.axes | declared.heat_map_axes)[key] for key in keys}
        names = short_names([result.config for result in results])
        titles = {
            result: f"{names[result.config]}\n{', '.join(result.setting_words(without=keys))}" for result in results
        }
        caption = f"{headline.subject}, by {' and '.join(lower_first(axis.label) for axis in axes.values())}."
        for panels in split_panels(grouped(results, titles.__getitem__)):
            yield Plot(slug(f"{headline.kind} {keys[0]}s"), caption, partial(_draw_heat_maps, headline, panels, axes))


def curve_plots(headline: Headline, declared: Declarations) -> Iterator[Plot]:
    """Yield the heat maps and line charts of an evaluation's main metric against the numeric settings that vary."""
    yield from _heat_map_plots(headline, declared)
    yield from _evaluation_setting_plots(headline, declared)
    yield from _training_setting_plots(headline)
