"""Colours. A strategy has one hue in all of a report's figures, and its settings are shades of that."""

import colorsys
from collections.abc import Callable, Collection, Iterable
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

import numpy as np
from matplotlib.colors import to_rgb

from orchestrator.report.estimates import Line, grouped

T = TypeVar("T")
# Okabe and Ito's colours, which stay apart for colour-blind readers; markers and dashes differ too, for print.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#444444", "#B8A800", "#7B4FB3")
MARKERS, _DASHES = "os^DvPX*", ("-", "--", ":", "-.")


class Style(NamedTuple):
    colour: tuple[float, float, float]
    marker: str
    dashes: str


class Palette:
    """Where there is one strategy, the hues tell models apart, or else sweeps."""

    def __init__(self, lines: Collection[Line]) -> None:
        varying = [key for key in ("strategy", "model", "sweep") if len({getattr(line, key) for line in lines}) > 1]
        self._key = next(iter(varying), "strategy")
        self._hues = {name: hue for hue, name in enumerate(dict.fromkeys(map(self.family, lines)))}

    def family(self, line: Line) -> str:
        return getattr(line, self._key)

    def hue(self, line: Line) -> int:
        return self._hues[self.family(line)]


def styles(hues: dict[str, int]) -> dict[str, Style]:
    """For the names of one figure, each with its hue."""
    found = {}
    for hue, names in grouped(hues, lambda name: hues[name] % len(COLOURS)).items():
        angle, own, saturation = colorsys.rgb_to_hls(*to_rgb(COLOURS[hue]))
        shades = np.linspace(0.7 * own, own + 0.4 * (1 - own), len(names)) if len(names) > 1 else [own]
        for number, (name, lightness) in enumerate(zip(names, shades, strict=True)):
            colour = colorsys.hls_to_rgb(angle, lightness, saturation)
            found[name] = Style(colour, MARKERS[(hue + number) % len(MARKERS)], _DASHES[number % len(_DASHES)])
    return found


def best_of_each_hue(items: Iterable[T], hue: Callable[[T], int], merit: Callable[[T], float], most: int) -> list[T]:
    """Each hue's best, then each one's second best, and so on. They keep their order."""
    items = list(items)
    turns = zip_longest(*grouped(sorted(items, key=merit, reverse=True), hue).values())
    chosen = [item for item in chain.from_iterable(turns) if item is not None][:most]
    return [item for item in items if item in chosen]
