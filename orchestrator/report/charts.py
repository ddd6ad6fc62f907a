"""Draws line charts, scatter charts and heat maps from plain numbers, at the width of an article's column or page."""

import io
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from orchestrator.report.estimates import grouped
from orchestrator.report.palette import MARKERS, Style, styles

SHAPES = [(marker, fill) for fill in ("full", "none") for marker in MARKERS]
COLUMN_INCHES = 3.4
PAGE_INCHES = 7.0
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Trace:
    """One named curve in a line chart, with the two ends of each point's confidence interval if there is one."""

    name: str
    hue: int
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    joined: bool = True
    """Whether a line joins the points. If so, the intervals are drawn as a band, and otherwise as bars."""


@dataclass(frozen=True)
class Point:
    """One point in a scatter chart, with the two ends of its vertical confidence interval."""

    name: str
    """The legend's name for the point's colour."""
    hue: int
    marker: str
    """The legend's name for the point's shape."""
    x: float
    y: float
    low: float
    high: float
    level: float | None = None
    """A setting's value to print beside the point. Such points of one colour and shape are joined by a line."""


class HeatMap(NamedTuple):
    """One panel of a heat map: its values, of shape [rows, columns], and the labels of its rows and columns."""

    values: np.ndarray
    row_labels: list[str]
    column_labels: list[str]


def _add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Add a legend under a figure's panels, in as many columns as fit, and enlarge the figure to hold it."""
    names = [textwrap.fill(name, 55) for name in handles]
    widest = max(len(line) for name in names for line in name.splitlines() or [""])
    across = min(max(int(figure.get_figwidth() / (0.55 + 0.066 * widest)), 1), len(names))
    legend = figure.legend(
        handles.values(), ["x"] * len(names), loc="outside lower center", ncols=across, frameon=False
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # given as a label, a name that starts with an underscore would be dropped
    lines = math.ceil(sum(name.count("\n") + 1 for name in names) / across)
    figure.set_size_inches(max(figure.get_figwidth(), 0.7 + 0.066 * widest), figure.get_figheight() + 0.17 * lines)


def _make_panels(
    titles: Sequence[str], x_label: str, y_label: str | None, same_y: bool = True, same_x: bool = True
) -> tuple[Figure, list[Any]]:
    """Create a figure with a grid of titled panels, labelling the axes only along the bottom and left edges."""
    across = 2 if len(titles) == 4 else min(len(titles), 3)
    down = math.ceil(len(titles) / across)
    figure = Figure(figsize=(COLUMN_INCHES if across == 1 else PAGE_INCHES, 1.85 * down + 0.55), layout="constrained")
    axes = list(figure.subplots(down, across, squeeze=False, sharex=same_x, sharey=same_y).flat)
    for number, (axis, title) in enumerate(zip(axes, titles, strict=False)):
        axis.set_title("\n".join(textwrap.fill(line, 32 if across == 3 else 48) for line in title.splitlines()))
        if number + across >= len(titles):
            axis.set_xlabel(x_label)
            axis.tick_params(labelbottom=True)
        if y_label and number % across == 0:
            axis.set_ylabel(textwrap.fill(y_label, 30))
    for spare in axes[len(titles) :]:
        spare.remove()
    return figure, axes[: len(titles)]


def _use_log_x(axis: Any, low: float, high: float) -> None:
    axis.set_xscale("log")
    ticks = LogLocator(subs=(1, 3) if high / low < 300 else (1,), numticks=7)
    axis.xaxis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter=NullFormatter())


def _scale_x(axis: Any, traces: list[Trace], x_is_setting: bool) -> None:
    """Choose the scale and the ticks of a chart panel's x axis.

    If x is a setting such as the patch size, the axis is logarithmic when its values vary widely, and has a tick at
    each value when there are only a few. Any other quantity is drawn on a linear axis that starts at zero.
    """
    values = sorted({x for trace in traces for x in trace.x})
    if x_is_setting and values[0] > 0 and values[-1] >= 30 * values[0]:
        _use_log_x(axis, values[0], values[-1])
    elif x_is_setting and len(values) <= 6 and min(np.diff(values), default=1) > np.ptp(values) / 10:
        axis.set_xticks(values, [f"{value:g}" for value in values])
    else:
        whole_numbers = all(value % 1 == 0 for value in values)
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=whole_numbers, steps=[1, 2, 5, 10]))
    if not x_is_setting:
        axis.set_xlim(left=0)


def _scale_y(axes: list[Any], traces: list[Trace], percent: bool) -> None:
    """Give chart panels one y range, from zero (or below) to just above the highest value, but not above 100%."""
    values = [y for trace in traces for y in (*trace.y, *(trace.high or ())) if math.isfinite(y)] or [0]
    bottom = 0 if min(values) >= 0 else None
    top = max(values) + 0.06 * (max(values) - min(0, *values))
    if top == 0:
        top = 100 if percent else 1
    if percent and max(values) <= 100:
        top = min(top, 100)
    for axis in axes:
        axis.set_ylim(bottom, top)


def _draw_trace(axis: Any, trace: Trace, style: Style, markers: bool, band_alpha: float) -> Line2D:
    """Draw one curve and its confidence intervals on a chart panel, and return its handle for the legend."""
    marker = style.marker if markers else ""
    dashes = style.dashes if trace.joined else ""
    (handle,) = axis.plot(trace.x, trace.y, color=style.colour, marker=marker, ls=dashes, ms=3.8, lw=1.2, clip_on=False)
    if trace.low is not None and trace.joined and len(trace.x) > 1:
        axis.fill_between(trace.x, trace.low, trace.high, color=style.colour, alpha=band_alpha, lw=0)
    elif trace.low is not None:
        axis.vlines(trace.x, trace.low, trace.high, color=style.colour, lw=1)
    return handle


@matplotlib.rc_context(STYLE)
def line_chart(
    panels: dict[str, list[Trace]],
    x_label: str,
    y_label: str | None,
    x_is_setting: bool = False,
    markers: bool = True,
    events: dict[str, set[float]] | None = None,
) -> Figure:
    """Draw a line chart with one or more panels and a shared legend.

    Args:
        panels: The curves of each panel, by the panel's title.
        x_label: The label of the x axis.
        y_label: The label of a y axis that all panels share. If None, each title says what its panel shows, and only
            the panels of percentages share a scale.
        x_is_setting: Whether x is a setting such as the patch size, rather than an amount that starts at zero.
        markers: Whether to mark each point.
        events: The x values at which to draw vertical lines, by their name in the legend.
    """
    figure, axes = _make_panels(list(panels), x_label, y_label, same_y=y_label is not None)
    all_traces = [trace for traces in panels.values() for trace in traces]
    trace_styles = styles({trace.name: trace.hue for trace in sorted(all_traces, key=lambda trace: trace.hue)})
    handles: dict[str, Any] = dict.fromkeys(trace_styles)
    for axis, traces in zip(axes, panels.values(), strict=True):
        band_alpha = 0.5 / max(len(traces), 4)
        for trace in traces:
            handles[trace.name] = _draw_trace(axis, trace, trace_styles[trace.name], markers, band_alpha)
        for name, places in (events or {}).items():
            for place in places:
                handles[name] = axis.axvline(place, color="#555555", lw=0.8, ls=(0, (2, 2)))
        axis.grid(alpha=0.25, lw=0.5)
    _scale_x(axes[0], all_traces, x_is_setting)
    axis_of = dict(zip(panels, axes, strict=True))
    titles_by_scale: dict[str, list[str]] = {}
    for title in panels:
        own_scale = "%" if "%" in title else title
        titles_by_scale.setdefault(y_label or own_scale, []).append(title)
    for scale, titles in titles_by_scale.items():
        traces = [trace for title in titles for trace in panels[title]]
        _scale_y([axis_of[title] for title in titles], traces, percent="%" in scale)
    _add_legend(figure, handles)
    return figure


def _join_levels(axis: Any, points: list[Point], point_styles: dict[str, Style]) -> None:
    """Join the points that differ only in their `level`, and print the levels beside one line of each shape."""
    with_levels = sorted((point for point in points if point.level is not None), key=lambda point: point.level or 0)
    lines = grouped(with_levels, lambda point: (point.name, point.marker))
    labelled = {shape: line for (_, shape), line in sorted(lines.items(), key=lambda item: item[1][-1].y)}
    for (name, _), line in lines.items():
        axis.plot([point.x for point in line], [point.y for point in line], color=point_styles[name].colour, lw=1)
    for line in labelled.values():
        for number, point in enumerate(line):
            offset = (-2, 4) if number % 2 == 0 else (2, -9)  # alternately above and below, since points can be close
            side = "right" if number % 2 == 0 else "left"
            axis.annotate(f"{point.level:g}", (point.x, point.y), offset, textcoords="offset points", size=6, ha=side)


@matplotlib.rc_context(STYLE)
def scatter_chart(panels: dict[str, list[Point]], x_label: str, y_label: str) -> Figure:
    """Draw a scatter chart of percentages against a logarithmic x axis, with a legend of colours and of shapes."""
    figure, axes = _make_panels(list(panels), x_label, y_label)
    all_points = [point for points in panels.values() for point in points]
    point_styles = styles({point.name: point.hue for point in all_points})
    shapes = dict(zip(dict.fromkeys(point.marker for point in all_points), SHAPES, strict=False))

    def marker_options(colour: object, shape_name: str) -> dict[str, Any]:
        marker, fill = shapes[shape_name]
        return {"color": colour, "marker": marker, "fillstyle": fill, "ms": 4.5, "ls": ""}

    for axis, points in zip(axes, panels.values(), strict=True):
        colours = [point_styles[point.name].colour for point in points]
        xs, lows, highs = zip(*((point.x, point.low, point.high) for point in points), strict=True)
        axis.vlines(xs, lows, highs, colors=colours, lw=0.8, alpha=0.6)
        for point, colour in zip(points, colours, strict=True):
            axis.plot(point.x, point.y, clip_on=False, **marker_options(colour, point.marker))
        _join_levels(axis, points, point_styles)
        axis.grid(alpha=0.25, lw=0.5)
    left = min(point.x for point in all_points) / 1.6
    right = max(point.x for point in all_points) * 1.6
    _use_log_x(axes[0], left, right)
    axes[0].set(xlim=(left, right), ylim=(0, min(max(point.high for point in all_points) + 5, 100)))
    colour_handles = {name: Line2D([], [], color=style.colour, lw=5) for name, style in point_styles.items()}
    # The trailing space keeps a shape's entry apart from that of a colour with the same name.
    shape_handles = {f"{name} ": Line2D([], [], **marker_options("#444444", name)) for name in shapes}
    _add_legend(figure, colour_handles | shape_handles)
    return figure


@matplotlib.rc_context(STYLE)
def heat_maps(panels: dict[str, HeatMap], x_label: str, y_label: str, colour_label: str) -> Figure:
    """Draw heat maps side by side on one colour scale, printing the values on any that is small enough."""
    figure, axes = _make_panels(list(panels), x_label, y_label, same_y=False, same_x=False)
    bottom = min(0, *(float(np.nanmin(panel.values)) for panel in panels.values()))
    top = max(float(np.nanmax(panel.values)) for panel in panels.values()) or 1
    for axis, panel in zip(axes, panels.values(), strict=True):
        image = axis.imshow(panel.values, vmin=bottom, vmax=top, cmap="viridis", aspect="auto")
        for set_ticks, labels in ((axis.set_xticks, panel.column_labels), (axis.set_yticks, panel.row_labels)):
            stride = math.ceil(len(labels) / 10)
            set_ticks(range(0, len(labels), stride), labels[::stride], size=7)
        if max(panel.values.shape) > 12:
            continue
        for (row, column), value in np.ndenumerate(panel.values):
            if not np.isnan(value):
                text = f"{value:.0f}" if "%" in colour_label else f"{value:.3g}"
                colour = "k" if value - bottom > 0.6 * (top - bottom) else "w"
                axis.text(column, row, text, ha="center", va="center", size=6.5, c=colour, in_layout=False)
    figure.colorbar(image, ax=axes, label=colour_label, shrink=0.85, ticks=MaxNLocator(5))
    return figure


@matplotlib.rc_context(STYLE)
def render_figure(figure: Figure, ending: str) -> bytes:
    """Return a figure as the bytes of a file in the given format, such as "png" or "pdf"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=ending, dpi=200)
    figure.set_layout_engine("none")  # the next format reuses this layout, which is most of the work
    return buffer.getvalue()
