"""Drawing pictures in rows, with words above and beside them."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from orchestrator.report.figures import COLUMN, PAGE, STYLE

LINE, SMALL_LINE, MARGIN = 0.15, 0.115, 0.05  # inches
LETTERS, SMALL_LETTERS = 15, 18.5  # to the inch


@dataclass(frozen=True)
class Strip:
    heading: str
    rows: Sequence[Sequence[np.ndarray]]
    """Of bytes [H, W, 3], all of one size."""
    above: Sequence[str] = ()
    """For each column."""
    beside: Sequence[str] = ()
    """For each row."""


def _fitted(text: str, inches: float) -> str:
    """A long line keeps both its ends."""
    room = max(int(inches * SMALL_LETTERS), 8)
    lines = text.splitlines()
    return "\n".join(line if len(line) <= room else f"{line[: room - 5]}\u2026{line[-4:]}" for line in lines)


def _height(texts: Sequence[str], line: float) -> float:
    return max((line * len(text.splitlines()) + MARGIN for text in texts if text), default=0)


@matplotlib.rc_context(STYLE)
def sheet(strips: Sequence[Strip], widest_tile: float = 0.95) -> Figure:
    """It is laid out in inches on one pair of axes, since a pair for each picture would take seconds."""
    words = [len(line) for strip in strips for text in strip.beside for line in text.splitlines()]
    left = min(max(words) / SMALL_LETTERS, 1.6) + 2 * MARGIN if words else MARGIN
    across = max(len(row) for strip in strips for row in strip.rows)
    pitch = min((PAGE - left) / across, widest_tile)
    width = max(left + pitch * across, COLUMN)
    axis, top = (figure := Figure()).add_axes((0, 0, 1, 1)), MARGIN
    for strip in strips:
        heading = textwrap.fill(strip.heading, int(width * LETTERS))
        axis.text(MARGIN, top, heading, va="top")
        top += _height([heading], LINE) + _height(strip.above, SMALL_LINE)
        for column, text in enumerate(strip.above):
            middle = left + column * pitch + (pitch - MARGIN) / 2
            axis.text(middle, top - 0.03, _fitted(text, pitch), ha="center", va="bottom", size=6.5)
        for number, row in enumerate(strip.rows):
            height = (pitch - MARGIN) * row[0].shape[0] / row[0].shape[1]
            for column, tile in enumerate(row):
                edges = left + column * pitch, left + (column + 1) * pitch - MARGIN, top + height, top
                axis.imshow(tile, extent=edges, interpolation="nearest" if len(tile) < 100 else None)
            if strip.beside:
                words_beside = _fitted(strip.beside[number], left - MARGIN)
                axis.text(left - MARGIN, top + height / 2, words_beside, ha="right", va="center", size=6.5)
            top += height + MARGIN
        top += MARGIN
    axis.set(xlim=(0, width), ylim=(top, 0), aspect="auto")
    axis.set_axis_off()
    figure.set_size_inches(width, top)
    return figure


def gallery(columns: list[tuple[str, np.ndarray]], heading: str = "", most_across: int = 8) -> Figure:
    """Each column is a title and images [N, 3, H, W] of bytes. Columns wrap into strips."""
    across = math.ceil(len(columns) / math.ceil(len(columns) / most_across))
    strips = []
    for start in range(0, len(columns), across):
        titles, images = zip(*columns[start : start + across], strict=True)
        rows = [[image.transpose(1, 2, 0) for image in row] for row in zip(*images, strict=False)]
        strips.append(Strip(heading * (not start), rows, titles))
    return sheet(strips)
