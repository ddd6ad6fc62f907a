"""Chooses colours for figures: each strategy keeps one hue throughout a report, with a shade for each recipe."""

import colorsys
from collections.abc import Callable, Collection, Iterable
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

import numpy as np
from matplotlib.colors import to_rgb

from orchestrator.report.configurations import Configuration
from orchestrator.report.estimates import grouped

T = TypeVar("T")
# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers and dashes differ too, for print.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#444444", "#B8A800", "#7B4FB3")
MARKERS = "os^DvPX*"
_DASHES = ("-", "--", ":", "-.")


class Style(NamedTuple):
    """The colour, marker and dash pattern of one curve in a chart."""

    colour: tuple[float, float, float]
    marker: str
    dashes: str


class Palette:
    """Assigns a hue to each strategy in a report. With only one strategy, hues go to models, or else to sweeps."""

    def __init__(self, configs: Collection[Configuration]) -> None:
        fields = ("strategy", "model", "sweep")
        varying = (field for field in fields if len({getattr(config, field) for config in configs}) > 1)
        self._field = next(varying, "strategy")
        self._hues = {name: hue for hue, name in enumerate(dict.fromkeys(map(self.hue_name, configs)))}

    def hue_name(self, config: Configuration) -> str:
        """Return the name that decides a configuration's hue in figures, which is usually its strategy's name."""
        return getattr(config, self._field)

    def hue(self, config: Configuration) -> int:
        """Return the number of the hue in which a configuration is drawn."""
        return self._hues[self.hue_name(config)]


def styles(hues: dict[str, int]) -> dict[str, Style]:
    """Return a style for each curve in a figure, so that curves of the same hue differ in shade, marker and dashes."""
    chosen = {}
    for hue, names in grouped(hues, lambda name: hues[name] % len(COLOURS)).items():
        angle, base, saturation = colorsys.rgb_to_hls(*to_rgb(COLOURS[hue]))
        shades = np.linspace(0.7 * base, base + 0.4 * (1 - base), len(names)) if len(names) > 1 else [base]
        for number, (name, lightness) in enumerate(zip(names, shades, strict=True)):
            colour = colorsys.hls_to_rgb(angle, lightness, saturation)
            chosen[name] = Style(colour, MARKERS[(hue + number) % len(MARKERS)], _DASHES[number % len(_DASHES)])
    return chosen


def best_of_each_hue(items: Iterable[T], hue: Callable[[T], int], merit: Callable[[T], float], most: int) -> list[T]:
    """Choose at most `most` items for a crowded figure: the best of each hue, then each hue's second best, and so on.

    `merit` scores an item, and higher is better. The chosen items are returned in their original order.
    """
    items = list(items)
    by_hue = grouped(sorted(items, key=merit, reverse=True), hue)
    in_turns = chain.from_iterable(zip_longest(*by_hue.values()))
    chosen = [item for item in in_turns if item is not None][:most]
    return [item for item in items if item in chosen]
