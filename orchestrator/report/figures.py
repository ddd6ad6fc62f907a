"""Drawing charts. Each function takes plain numbers, and returns a figure of a column's or a page's width."""

import io
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from orchestrator.report.palette import MARKERS, styles

SHAPES = [(marker, fill) for fill in ("full", "none") for marker in MARKERS]
COLUMN, PAGE = 3.4, 7.0  # inches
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
    name: str
    hue: int
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    joined: bool = True


@dataclass(frozen=True)
class Point:
    name: str
    hue: int
    marker: str
    """The name that its marker stands for."""
    x: float
    y: float
    low: float
    high: float


def _legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Under the panels, in as many columns as fit. The figure grows to hold it."""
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


def _panels(
    titles: Sequence[str], x_label: str, y_label: str | None, same_y: bool = True, same_x: bool = True
) -> tuple[Figure, list[Any]]:
    """The axes are named only at the edges."""
    across = 2 if len(titles) == 4 else min(len(titles), 3)
    down = math.ceil(len(titles) / across)
    figure = Figure(figsize=(COLUMN if across == 1 else PAGE, 1.85 * down + 0.55), layout="constrained")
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


def _logarithmic(axis: Any, low: float, high: float) -> None:
    axis.set_xscale("log")
    ticks = LogLocator(subs=(1, 3) if high / low < 300 else (1,), numticks=7)
    axis.xaxis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter=NullFormatter())


def _scale_x(axis: Any, traces: list[Trace], levels: bool) -> None:
    values = sorted({x for trace in traces for x in trace.x})
    if levels and values[0] > 0 and values[-1] >= 30 * values[0]:
        _logarithmic(axis, values[0], values[-1])
    elif levels and len(values) <= 6 and min(np.diff(values), default=1) > np.ptp(values) / 10:
        axis.set_xticks(values, [f"{value:g}" for value in values])
    else:
        axis.xaxis.set_major_locator(
            MaxNLocator(5, integer=all(value % 1 == 0 for value in values), steps=[1, 2, 5, 10])
        )
    if not levels:
        axis.set_xlim(left=0)


def _scale_y(axes: list[Any], traces: list[Trace], percent: bool) -> None:
    values = [y for trace in traces for y in (*trace.y, *(trace.high or ())) if math.isfinite(y)] or [0]
    top = max(values) + 0.06 * (max(values) - min(0, *values)) or (100 if percent else 1)
    for axis in axes:
        axis.set_ylim(0 if min(values) >= 0 else None, min(top, 100) if percent and max(values) <= 100 else top)


@matplotlib.rc_context(STYLE)
def chart(
    panels: dict[str, list[Trace]],
    x_label: str,
    y_label: str | None,
    levels: bool = False,
    markers: bool = True,
    events: dict[str, set[float]] | None = None,
) -> Figure:
    """A joined trace's interval is a band, and any other's a bar.

    Without `y_label` the titles say what is drawn, and only percentages share a scale. With `levels`, x is a setting
    and not an amount that starts at 0. `events` are upright lines.
    """
    figure, axes = _panels(list(panels), x_label, y_label, same_y=y_label is not None)
    every = [trace for traces in panels.values() for trace in traces]
    looks = styles({trace.name: trace.hue for trace in sorted(every, key=lambda trace: trace.hue)})
    handles: dict[str, Any] = dict.fromkeys(looks)
    for axis, traces in zip(axes, panels.values(), strict=True):
        for trace in traces:
            colour, marker, dashes = looks[trace.name]
            look = {"color": colour, "marker": marker * markers, "ls": dashes * trace.joined}
            (handles[trace.name],) = axis.plot(trace.x, trace.y, ms=3.8, lw=1.2, clip_on=False, **look)
            if trace.low is not None and trace.joined and len(trace.x) > 1:
                axis.fill_between(trace.x, trace.low, trace.high, color=colour, alpha=0.5 / max(len(traces), 4), lw=0)
            elif trace.low is not None:
                axis.vlines(trace.x, trace.low, trace.high, color=colour, lw=1)
        for name, places in (events or {}).items():
            for place in places:
                handles[name] = axis.axvline(place, color="#555555", lw=0.8, ls=(0, (2, 2)))
        axis.grid(alpha=0.25, lw=0.5)
    _scale_x(axes[0], every, levels)
    scales: dict[str, list[int]] = {}
    for number, title in enumerate(panels):
        scales.setdefault(y_label or ("%" if "%" in title else title), []).append(number)
    for scale, numbers in scales.items():
        own = [trace for number in numbers for trace in list(panels.values())[number]]
        _scale_y([axes[number] for number in numbers], own, "%" in scale)
    _legend(figure, handles)
    return figure


@matplotlib.rc_context(STYLE)
def scatter(panels: dict[str, list[Point]], x_label: str, y_label: str) -> Figure:
    """Percentages on a logarithmic x axis. The legend has the colours, and then the markers."""
    figure, axes = _panels(list(panels), x_label, y_label)
    points = [point for own in panels.values() for point in own]
    looks = styles({point.name: point.hue for point in points})
    markers = dict(zip(dict.fromkeys(point.marker for point in points), SHAPES, strict=False))

    def look(colour: object, marker: str) -> dict[str, Any]:
        return {"color": colour, "marker": markers[marker][0], "fillstyle": markers[marker][1], "ms": 4.5, "ls": ""}

    for axis, own in zip(axes, panels.values(), strict=True):
        colours = [looks[point.name].colour for point in own]
        axis.vlines(*zip(*((p.x, p.low, p.high) for p in own), strict=True), colors=colours, lw=0.8, alpha=0.6)
        for point, colour in zip(own, colours, strict=True):
            axis.plot(point.x, point.y, clip_on=False, **look(colour, point.marker))
        axis.grid(alpha=0.25, lw=0.5)
    low, high = min(point.x for point in points) / 1.6, max(point.x for point in points) * 1.6
    _logarithmic(axes[0], low, high)
    axes[0].set(xlim=(low, high), ylim=(0, min(max(point.high for point in points) + 5, 100)))
    key = {name: Line2D([], [], color=style.colour, lw=5) for name, style in looks.items()}
    _legend(figure, key | {f"{name} ": Line2D([], [], **look("#444444", name)) for name in markers})
    return figure


@matplotlib.rc_context(STYLE)
def heat_maps(
    panels: dict[str, tuple[np.ndarray, list[str], list[str]]], x_label: str, y_label: str, scale: str
) -> Figure:
    """Each panel is values [rows, columns], with the labels of its rows and of its columns."""
    figure, axes = _panels(list(panels), x_label, y_label, same_y=False, same_x=False)
    bottom = min(0, *(float(np.nanmin(values)) for values, _, _ in panels.values()))
    top = max(float(np.nanmax(values)) for values, _, _ in panels.values()) or 1
    for axis, (values, rows, columns) in zip(axes, panels.values(), strict=True):
        image = axis.imshow(values, vmin=bottom, vmax=top, cmap="viridis", aspect="auto")
        for set_ticks, labels in ((axis.set_xticks, columns), (axis.set_yticks, rows)):
            every = math.ceil(len(labels) / 10)
            set_ticks(range(0, len(labels), every), labels[::every], size=7)
        for (row, column), value in np.ndenumerate(values) if max(values.shape) <= 12 else ():
            if not np.isnan(value):
                text = f"{value:.0f}" if "%" in scale else f"{value:.3g}"
                colour = "k" if value - bottom > 0.6 * (top - bottom) else "w"
                axis.text(column, row, text, ha="center", va="center", size=6.5, c=colour, in_layout=False)
    figure.colorbar(image, ax=axes, label=scale, shrink=0.85, ticks=MaxNLocator(5))
    return figure


@matplotlib.rc_context(STYLE)
def save_figure(figure: Figure, ending: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=ending, dpi=200)
    figure.set_layout_engine("none")  # the next format keeps the layout, which is most of the work
    return buffer.getvalue()
