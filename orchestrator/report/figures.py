"""Drawing. Each function takes plain numbers and returns a figure at print size."""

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

# Okabe and Ito's colours, which stay apart for colour-blind readers; markers differ too, for print.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999999", "#B8A800")
_MARKERS = "os^DvPX*"
_SHAPES = [(marker, fill) for fill in ("full", "none", "left") for marker in _MARKERS]
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Trace:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None


@dataclass(frozen=True)
class Point:
    colour: str
    """The name that its colour stands for."""
    marker: str
    x: float
    y: float
    low: float
    high: float


def _legend(figure: Figure, handles: dict[str, Any], place: Any, columns: int = 1) -> None:
    legend = figure.legend(handles.values(), ["x"] * len(handles), loc=place, ncols=columns, frameon=False)
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set_text(name)  # given as a label, a name that starts with an underscore would be dropped


def _wrapped(title: str, width: int = 34) -> str:
    return "\n".join(textwrap.fill(line, width, break_on_hyphens=False) for line in title.splitlines())


def _panels(count: int, most_across: int = 3, width: float = 3.0, height: float = 2.5) -> tuple[Figure, list[Any]]:
    across = 2 if count == 4 and most_across == 3 else min(count, most_across)
    down = math.ceil(count / across)
    figure = Figure(figsize=(max(width * across, 4.2), height * down + 0.45), layout="constrained")
    figure.get_layout_engine().set(wspace=0.07)  # type: ignore[union-attr,call-arg]
    axes = list(figure.subplots(down, across, squeeze=False).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


@matplotlib.rc_context(STYLE)
def chart(
    panels: dict[str, list[Trace]], x_label: str, y_label: str | None, markers: bool = True, order: Sequence[str] = ()
) -> Figure:
    """A name has one colour in all panels. A trace of one point gets an error bar, a longer one a band.

    `order` is the names that come first in the legend and the colours, whichever is drawn on top.
    """
    figure, axes = _panels(len(panels))
    names = list(dict.fromkeys([*order, *(trace.name for traces in panels.values() for trace in traces)]))
    handles = {}
    for axis, (title, traces) in zip(axes, panels.items(), strict=True):
        for trace in traces:
            number = names.index(trace.name)
            colour, marker = _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)] if markers else ""
            style = "" if len(trace.x) == 1 else "-" if number < len(_COLOURS) else "--"
            (handles[trace.name],) = axis.plot(
                trace.x, trace.y, color=colour, marker=marker, ms=4.5, lw=1.3, ls=style, clip_on=False
            )
            if trace.low is not None and len(trace.x) == 1:
                axis.vlines(trace.x, trace.low, trace.high, color=colour, lw=1.2)
            elif trace.low is not None:
                axis.fill_between(trace.x, trace.low, trace.high, color=colour, alpha=0.13, lw=0)
        axis.set(title=_wrapped(title), xlabel=x_label, ylabel=y_label)
        axis.set_xlim(left=0 if min(min(trace.x, default=0) for trace in traces) >= 0 else None)
        bottom = 0 if min(min(trace.y, default=0) for trace in traces) >= 0 else None
        axis.set_ylim(bottom, min(axis.get_ylim()[1], 100) if "%" in f"{y_label}{title}" else None)
        axis.grid(alpha=0.25, lw=0.5)
    across = max(int(figure.get_figwidth() / (0.6 + 0.075 * max(map(len, names)))), 1)
    _legend(figure, {name: handles[name] for name in names if name in handles}, "outside lower center", across)
    figure.set_figheight(figure.get_figheight() + 0.2 * (math.ceil(len(names) / across) - 1))
    return figure


def told_apart(panels: dict[str, list[Point]]) -> list[dict[str, list[Point]]]:
    """The panels' points in as many figures as it takes for no two names to share a colour or a marker."""
    points = [(title, point) for title, own in panels.items() for point in own]
    colours, markers = (list(dict.fromkeys(getattr(point, key) for _, point in points)) for key in ("colour", "marker"))
    figures: dict[tuple[int, int], dict[str, list[Point]]] = {}
    for title, point in points:
        figure = colours.index(point.colour) // len(_COLOURS), markers.index(point.marker) // len(_SHAPES)
        figures.setdefault(figure, {}).setdefault(title, []).append(point)
    return list(figures.values())


@matplotlib.rc_context(STYLE)
def scatter(panels: dict[str, list[Point]], x_label: str, y_label: str) -> Figure:
    """Percentages on a logarithmic x axis, with one legend for the colours and one for the markers."""
    figure, axes = _panels(len(panels), most_across=2, width=3.6, height=2.9)
    points = [point for own in panels.values() for point in own]
    colours = dict(zip(dict.fromkeys(point.colour for point in points), _COLOURS, strict=False))
    markers = dict(zip(dict.fromkeys(point.marker for point in points), _SHAPES, strict=False))

    def style(colour: str, marker: tuple[str, str]) -> dict[str, Any]:
        return {"color": colour, "marker": marker[0], "fillstyle": marker[1], "ms": 5.5, "ls": ""}

    for axis, (title, own) in zip(axes, panels.items(), strict=True):
        for point in own:
            axis.vlines(point.x, point.low, point.high, color=colours[point.colour], lw=0.8, alpha=0.6)
            axis.plot(point.x, point.y, clip_on=False, **style(colours[point.colour], markers[point.marker]))
        axis.set(title=_wrapped(title, 44), xlabel=x_label, ylabel=y_label, xscale="log")
        axis.set_xlim(min(point.x for point in points) / 1.6, max(point.x for point in points) * 1.6)
        axis.set_ylim(0, min(max(point.high for point in points) + 5, 100))
        axis.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter())
        axis.grid(alpha=0.25, lw=0.5)
    keys = [
        {name: Line2D([], [], color=colour, lw=5) for name, colour in colours.items()},
        {name: Line2D([], [], **style("#444444", marker)) for name, marker in markers.items()},
    ]
    for key, side in zip(keys, ("left", "right"), strict=True):
        _legend(figure, key, f"outside lower {side}")
    needed = sum(0.7 + 0.07 * max(map(len, key)) for key in keys)
    figure.set_size_inches(max(figure.get_figwidth(), needed), figure.get_figheight() + 0.18 * max(map(len, keys)))
    return figure


@matplotlib.rc_context(STYLE)
def heat_maps(
    panels: dict[str, tuple[np.ndarray, list[str], list[str]]], x_label: str, y_label: str, scale: str
) -> Figure:
    """Each panel is values [rows, columns], with the labels of its rows and of its columns."""
    figure, axes = _panels(len(panels), width=2.7, height=2.4)
    bottom = min(0, *(float(np.nanmin(values)) for values, _, _ in panels.values()))
    top = max(float(np.nanmax(values)) for values, _, _ in panels.values()) or 1
    for axis, (title, (values, rows, columns)) in zip(axes, panels.items(), strict=True):
        image = axis.imshow(values, vmin=bottom, vmax=top, cmap="viridis", aspect="auto")
        axis.set(title=_wrapped(title), xlabel=x_label, ylabel=y_label)
        axis.set_xticks(range(len(columns)), columns)
        axis.set_yticks(range(len(rows)), rows)
        for (row, column), value in np.ndenumerate(values) if max(values.shape) <= 12 else ():
            if not np.isnan(value):
                text = f"{value:.0f}" if "%" in scale else f"{value:.3g}"
                colour = "k" if value - bottom > 0.6 * (top - bottom) else "w"
                axis.text(column, row, text, ha="center", va="center", size=8, c=colour)
    figure.colorbar(image, ax=axes, label=scale, shrink=0.85, ticks=MaxNLocator(5))
    return figure


@matplotlib.rc_context(STYLE)
def gallery(columns: list[tuple[str, np.ndarray]], most_across: int = 9) -> Figure:
    """Each column is a title and images [N, 3, H, W] of bytes. Columns wrap into bands."""
    bands = math.ceil(len(columns) / most_across)
    across, down = math.ceil(len(columns) / bands), len(columns[0][1])
    lines = max(2, *(title.count("\n") + 1 for title, _ in columns))
    figure = Figure(figsize=(1.05 * across, bands * (1.02 * down + 0.11 + 0.12 * lines)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.01, h_pad=0.01, wspace=0, hspace=0)  # type: ignore[union-attr,call-arg]
    axes = figure.subplots(bands * down, across, squeeze=False)
    for axis in axes.flat:
        axis.set_axis_off()
    for number, (title, images) in enumerate(columns):
        band, column = divmod(number, across)
        axes[band * down, column].set_title(title, size=7)
        for row, image in enumerate(images):
            axes[band * down + row, column].imshow(
                image.transpose(1, 2, 0), interpolation="nearest" if image.shape[1] < 100 else None
            )
    return figure


@matplotlib.rc_context(STYLE)
def save_figure(figure: Figure, ending: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=ending, dpi=170, bbox_inches="tight")
    return buffer.getvalue()
