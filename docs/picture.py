"""Draw the README's picture from the demo's results: `masksweep run demo && python docs/picture.py`."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure, SubFigure

import masksweep
from orchestrator.report.palette import COLOURS
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store import layout
from tasks.core.arrays import from_npz
from tasks.core.pictures import picked_views
from tasks.evaluations.misses import MISSES_FILE, read_misses

IMAGES_PER_ROW = 3


def draw_rows(panel: SubFigure, title: str, images: list[list[np.ndarray]], captions: list[list[str]]) -> None:
    """Fill a panel with two rows of images, each above its caption."""
    panel.suptitle(title, weight="bold")
    for row_axes, row, row_captions in zip(panel.subplots(2, IMAGES_PER_ROW), images, captions, strict=True):
        for axes, image, caption in zip(row_axes, row, row_captions, strict=True):
            axes.imshow(image)
            axes.set(xticks=[], yticks=[], xlabel=caption)


def draw_training(panel: SubFigure, demo: OpenedSweep) -> None:
    """Show some training images above the masked views that the `greedy` strategy picked for them."""
    greedy = next(s.training for s in demo.states if s.training and s.record.names["strategy"] == "greedy")
    picks = from_npz(demo.store.read(greedy, layout.PICKS))
    images = picks["images"][:IMAGES_PER_ROW]
    views = picked_views(images, picks["boxes"][:IMAGES_PER_ROW])[0]
    rows = [list(batch.transpose(0, 2, 3, 1)) for batch in (images, views)]
    captions = [["", "images", ""], ["", "greedy's masks\n", ""]]
    draw_rows(panel, "1. Train on the masks\nthat hurt most", rows, captions)


def draw_certification(panel: SubFigure, demo: OpenedSweep) -> None:
    """Show images that the `greedy` model certifies, under the pair of masks that fools the `plain` model."""
    certified = masksweep.rows("demo").query("strategy == 'greedy' and masks == 6 and certified")
    labels = dict(zip(certified["image"], certified["label"], strict=True))
    plain = next(state for state in demo.states if state.record.names["strategy"] == "plain")
    _, finest = plain.finished_evaluations()[-1]
    misses = read_misses(demo.store.read(finest, MISSES_FILE))
    miss_by_label = {labels[miss.image]: miss for miss in misses if miss.image in labels}
    shown = list(miss_by_label.values())[:IMAGES_PER_ROW]
    captions = [
        [f"label {labels[miss.image]}" for miss in shown],
        [f"plain: {miss.prediction} \u2717\ngreedy: {labels[miss.image]} \u2713" for miss in shown],
    ]
    images = [[miss.pixels(masked) for miss in shown] for masked in (False, True)]
    draw_rows(panel, "2. Certify: correct under every pair\nof masks, so safe from any 5 px patch", images, captions)


def draw_comparison(panel: SubFigure) -> None:
    """Show each strategy's certified accuracy as a bar chart."""
    panel.suptitle("3. Compare the strategies\n", weight="bold")
    axes = panel.subplots()
    table = masksweep.results("demo").query("metric == 'certified_accuracy'")
    for number, (strategy, rows) in enumerate(table.groupby("strategy", sort=False)):
        positions = np.arange(2) + 0.28 * (number - 1)
        bars = axes.bar(positions, 100 * rows["value"], 0.26, color=COLOURS[number], label=strategy)
        axes.bar_label(bars, fmt="%.0f")
    axes.set(xticks=[0, 1], xticklabels=["3x3 masks", "6x6 masks"], ylabel="Certified accuracy (%)", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 0.93), columnspacing=1, handlelength=1)


def main() -> None:
    """Write picture.png beside this script."""
    matplotlib.rcParams.update({"font.size": 10, "figure.titlesize": 11})
    demo = OpenedSweep.open("demo", [], "results")
    figure = Figure(figsize=(10.5, 3.3), layout="constrained")
    panels = figure.add_gridspec(1, 3, wspace=0.06, width_ratios=[1, 1, 1.15])
    draw_training(figure.add_subfigure(panels[0]), demo)
    draw_certification(figure.add_subfigure(panels[1]), demo)
    draw_comparison(figure.add_subfigure(panels[2]))
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)


if __name__ == "__main__":
    main()
