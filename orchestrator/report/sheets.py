"""Draws grids of pictures, with labels above and beside them."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from orchestrator.report.charts import COLUMN_INCHES, PAGE_INCHES, STYLE

# Lengths are in inches. Headings are in normal type, and the pictures' labels in small type.
MARGIN = 0.05
LINE_HEIGHT = 0.15
SMALL_LINE_HEIGHT = 0.115
LETTERS_PER_INCH = 15
SMALL_LETTERS_PER_INCH = 18.5


@dataclass(frozen=True)
class Strip:
    """A grid of pictures under one heading, with optional labels for its columns and rows."""

    heading: str
    rows: Sequence[Sequence[np.ndarray]]
    """The pictures, as uint8 arrays [H, W, 3], all of one size."""
    above: Sequence[str] = ()
    """A label for each column."""
    beside: Sequence[str] = ()
    """A label for each row."""


def _shortened(text: str, inches: float) -> str:
    """Shorten each line of a label to fit a width, by replacing some of its middle with an ellipsis."""
    room = max(int(inches * SMALL_LETTERS_PER_INCH), 8)
    lines = text.splitlines()
    return "\n".join(line if len(line) <= room else f"{line[: room - 5]}\u2026{line[-4:]}" for line in lines)


def _text_height(texts: Sequence[str], line_height: float) -> float:
    return max((line_height * len(text.splitlines()) + MARGIN for text in texts if text), default=0)


@matplotlib.rc_context(STYLE)
def sheet(strips: Sequence[Strip], widest_tile: float = 0.95) -> Figure:
    """Draw labelled grids of pictures one under another, with each picture at most `widest_tile` inches wide.

    Everything is positioned in inches on one Matplotlib Axes, because an Axes for each picture would take seconds.
    """
    label_lengths = [len(line) for strip in strips for text in strip.beside for line in text.splitlines()]
    left = MARGIN
    if label_lengths:
        left = min(max(label_lengths) / SMALL_LETTERS_PER_INCH, 1.6) + 2 * MARGIN
    across = max(len(row) for strip in strips for row in strip.rows)
    pitch = min((PAGE_INCHES - left) / across, widest_tile)
    width = max(left + pitch * across, COLUMN_INCHES)
    figure = Figure()
    axis = figure.add_axes((0, 0, 1, 1))
    top = MARGIN
    for strip in strips:
        heading = textwrap.fill(strip.heading, int(width * LETTERS_PER_INCH))
        axis.text(MARGIN, top, heading, va="top")
        top += _text_height([heading], LINE_HEIGHT) + _text_height(strip.above, SMALL_LINE_HEIGHT)
        for column, text in enumerate(strip.above):
            middle = left + column * pitch + (pitch - MARGIN) / 2
            axis.text(middle, top - 0.03, _shortened(text, pitch), ha="center", va="bottom", size=6.5)
        for number, row in enumerate(strip.rows):
            height = (pitch - MARGIN) * row[0].shape[0] / row[0].shape[1]
            for column, tile in enumerate(row):
                edges = left + column * pitch, left + (column + 1) * pitch - MARGIN, top + height, top
                axis.imshow(tile, extent=edges, interpolation="nearest" if len(tile) < 100 else None)
            if strip.beside:
                label = _shortened(strip.beside[number], left - MARGIN)
                axis.text(left - MARGIN, top + height / 2, label, ha="right", va="center", size=6.5)
            top += height + MARGIN
        top += MARGIN
    axis.set(xlim=(0, width), ylim=(top, 0), aspect="auto")
    axis.set_axis_off()
    figure.set_size_inches(width, top)
    return figure


def image_columns(columns: list[tuple[str, np.ndarray]], heading: str = "", most_across: int = 8) -> Figure:
    """Draw titled columns of images side by side, wrapping onto further rows if there are more than `most_across`.

    Each column is a title and a uint8 array [N, 3, H, W].
    """
    across = math.ceil(len(columns) / math.ceil(len(columns) / most_across))
    strips = []
    for start in range(0, len(columns), across):
        titles, images = zip(*columns[start : start + across], strict=True)
        rows = [[image.transpose(1, 2, 0) for image in row] for row in zip(*images, strict=False)]
        strips.append(Strip(heading if start == 0 else "", rows, titles))
    return sheet(strips)
