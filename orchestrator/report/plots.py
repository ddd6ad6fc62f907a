"""A figure before it is drawn, and the bounds that keep a large sweep's report small and quick."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from matplotlib.figure import Figure

from orchestrator.report.estimates import grouped
from orchestrator.report.figures import Trace
from orchestrator.report.palette import best_of_each_hue

MOST_PANELS, MOST_NAMES = 9, 12
T = TypeVar("T")


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    draw: Callable[[], Figure]
    family: str = ""
    """Figures of one sort, which take turns when not all can be drawn. Default: those of its name."""
    left_out: str = ""
    """What it has no room for."""


def pages(panels: dict[str, T]) -> Iterator[dict[str, T]]:
    items = list(panels.items())
    return (dict(items[start : start + MOST_PANELS]) for start in range(0, len(items), MOST_PANELS))


def spread_out(items: Sequence[T], most: int) -> list[T]:
    """The first, the last, and others evenly between."""
    return [
        items[place] for place in np.unique(np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int))
    ]


def shown_of(shown: int, total: int, what: str) -> str:
    return f"It shows {shown:,} of {total:,} {what}." if shown < total else ""


def charts(
    name: str,
    caption: str,
    panels: dict[str, list[Trace]],
    draw: Callable[[dict[str, list[Trace]]], Figure],
    sign: int = 1,
    left_out: str = "",
) -> Iterator[Plot]:
    """Of too many traces, it keeps each hue's best. `sign` is -1 if lower is better."""
    for page in pages(panels):
        by_name = grouped((trace for traces in page.values() for trace in traces), lambda trace: trace.name)
        hues = {name: own[0].hue for name, own in by_name.items()}
        merits = {name: sign * float(np.mean([y for trace in own for y in trace.y])) for name, own in by_name.items()}
        kept = best_of_each_hue(by_name, hues.__getitem__, merits.__getitem__, MOST_NAMES)
        fewer = {title: [trace for trace in traces if trace.name in kept] for title, traces in page.items()}
        note = " ".join(filter(None, (left_out, shown_of(len(kept), len(by_name), "lines, the best of each hue"))))
        yield Plot(name, caption, partial(draw, {title: own for title, own in fewer.items() if own}), left_out=note)


def within(plots: list[Plot], most: int) -> list[Plot]:
    """Each family's first figure, then each one's second, and so on."""
    turns = [pair for own in grouped(plots, lambda plot: plot.family or plot.name).values() for pair in enumerate(own)]
    return [plot for _, plot in sorted(turns, key=lambda pair: pair[0])[:most]]
