"""Describes figures before they are drawn, and limits their number and size so that large reports stay quick."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from matplotlib.figure import Figure

from orchestrator.report.charts import Trace
from orchestrator.report.estimates import grouped
from orchestrator.report.palette import best_of_each_hue
from orchestrator.report.wording import join_sentences, subset_note

MOST_PANELS = 9
MOST_NAMES = 12  # in a legend
T = TypeVar("T")


@dataclass(frozen=True)
class Plot:
    """A figure that a report may include: its file name, its caption, and a function that draws it on demand."""

    name: str
    caption: str
    draw: Callable[[], Figure]
    family: str = ""
    """The sort of figure, so that a report with too many can keep some of each sort. Default: its name."""
    left_out: str = ""
    """A note on any data that the figure has no room for."""


def split_panels(panels: dict[str, T]) -> Iterator[dict[str, T]]:
    """Split a chart's panels into groups that are small enough for one figure each."""
    items = list(panels.items())
    return (dict(items[start : start + MOST_PANELS]) for start in range(0, len(items), MOST_PANELS))


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    """Return at most `most` items: the first, the last, and others evenly spaced between them."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in np.unique(places)]


def best_only_note(shown: int, total: int) -> str:
    """Return a sentence for a caption, saying that a figure shows only `shown` of `total` configurations.

    Returns an empty string if it shows them all.
    """
    return subset_note(shown, total, "configurations: the best of each colour")


def chart_plots(
    name: str,
    caption: str,
    panels: dict[str, list[Trace]],
    draw: Callable[[dict[str, list[Trace]]], Figure],
    sign: int = 1,
    left_out: str = "",
) -> Iterator[Plot]:
    """Yield as many figures as a chart's panels need, keeping only the best curves if the legend would overflow.

    `sign` is 1 if higher values are better, and -1 if lower values are.
    """
    for group in split_panels(panels):
        by_name = grouped((trace for traces in group.values() for trace in traces), lambda trace: trace.name)
        hues = {label: traces[0].hue for label, traces in by_name.items()}
        merits = {
            label: sign * float(np.mean([y for trace in traces for y in trace.y])) for label, traces in by_name.items()
        }
        kept = best_of_each_hue(by_name, hues.__getitem__, merits.__getitem__, MOST_NAMES)
        thinned = {title: [trace for trace in traces if trace.name in kept] for title, traces in group.items()}
        not_empty = {title: traces for title, traces in thinned.items() if traces}
        note = join_sentences(left_out, best_only_note(len(kept), len(by_name)))
        yield Plot(name, caption, partial(draw, not_empty), left_out=note)


def choose_plots(plots: list[Plot], most: int) -> list[Plot]:
    """Choose at most `most` figures to draw, spread evenly over families of figures such as curves and galleries.

    The first figure of every family is chosen before the second of any, and so on.
    """
    families = grouped(plots, lambda plot: plot.family or plot.name)
    numbered = [pair for family in families.values() for pair in enumerate(family)]
    return [plot for _, plot in sorted(numbered, key=lambda pair: pair[0])[:most]]
