"""Draws the README's picture from the demo's results: `masksweep run demo && python docs/picture.py`."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure, SubFigure

import masksweep
from orchestrator.report.palette import COLOURS
from orchestrator.results.opened import OpenedSweep
from orchestrator.store import layout
from tasks.core.arrays import from_npz
from tasks.core.pictures import picked_views
from tasks.evaluations.misses import MISSES_FILE, read_misses

SHOWN = 3


def two_rows(panel: SubFigure, title: str, images: list[list[np.ndarray]], words: list[list[str]]) -> None:
    panel.suptitle(title, weight="bold")
    for axes, row, texts in zip(panel.subplots(2, SHOWN), images, words, strict=True):
        for axis, image, text in zip(axes, row, texts, strict=True):
            axis.imshow(image)
            axis.set(xticks=[], yticks=[], xlabel=text)


def training(panel: SubFigure, demo: OpenedSweep) -> None:
    greedy = next(s.training for s in demo.states if s.training and s.record.names["strategy"] == "greedy")
    picks = from_npz(demo.store.read(greedy, layout.PICKS))
    images = picks["images"][:SHOWN]
    rows = [list(batch.transpose(0, 2, 3, 1)) for batch in (images, picked_views(images, picks["boxes"][:SHOWN])[0])]
    two_rows(panel, "1. Train on the masks\nthat hurt most", rows, [["", "images", ""], ["", "greedy's masks\n", ""]])


def certifying(panel: SubFigure, demo: OpenedSweep) -> None:
    rows = masksweep.rows("demo").query("strategy == 'greedy' and masks == 6 and certified")
    labels = dict(zip(rows["image"], rows["label"], strict=True))
    plain = next(state for state in demo.states if state.record.names["strategy"] == "plain")
    misses = read_misses(demo.store.read(plain.manifests[plain.record.evaluations[-1].id or ""], MISSES_FILE))
    shown = list({labels[miss.image]: miss for miss in misses if miss.image in labels}.values())[:SHOWN]
    words = [
        [f"label {labels[miss.image]}" for miss in shown],
        [f"plain: {miss.prediction} \u2717\ngreedy: {labels[miss.image]} \u2713" for miss in shown],
    ]
    images = [[miss.pixels(masked) for miss in shown] for masked in (False, True)]
    two_rows(panel, "2. Certify: right under every pair\nof masks, so under any 5 px patch", images, words)


def comparing(panel: SubFigure) -> None:
    panel.suptitle("3. Compare the grid\n", weight="bold")
    axis, table = panel.subplots(), masksweep.results("demo").query("metric == 'certified_accuracy'")
    for number, (strategy, own) in enumerate(table.groupby("strategy", sort=False)):
        places = np.arange(2) + 0.28 * (number - 1)
        bars = axis.bar(places, 100 * own["value"], 0.26, color=COLOURS[number], label=strategy)
        axis.bar_label(bars, fmt="%.0f")
    axis.set(xticks=[0, 1], xticklabels=["3x3 masks", "6x6 masks"], ylabel="Certified accuracy (%)", ylim=(0, 100))
    axis.spines[["top", "right"]].set_visible(False)
    axis.legend(ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 0.93), columnspacing=1, handlelength=1)


if __name__ == "__main__":
    matplotlib.rcParams.update({"font.size": 10, "figure.titlesize": 11})
    figure, demo = Figure(figsize=(10.5, 3.3), layout="constrained"), OpenedSweep.open("demo", [], "results")
    places = figure.add_gridspec(1, 3, wspace=0.06, width_ratios=[1, 1, 1.15])
    training(figure.add_subfigure(places[0]), demo)
    certifying(figure.add_subfigure(places[1]), demo)
    comparing(figure.add_subfigure(places[2]))
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
