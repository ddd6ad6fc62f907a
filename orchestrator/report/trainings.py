"""Figures of the trainings: their curves, and the masks that each strategy picks."""

import textwrap
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orchestrator.report.estimates import Line, Series, grouped, short_names
from orchestrator.report.figures import Trace, chart
from orchestrator.report.palette import Palette, best_of_each_hue
from orchestrator.report.plots import MOST_NAMES, Plot, shown_of
from orchestrator.report.sheets import gallery
from orchestrator.report.table import slug
from orchestrator.store import layout
from tasks.core.arrays import from_npz
from tasks.core.pictures import picked_views

_PANELS = {
    "loss": ("Training loss", 1),
    "accuracy": ("Training accuracy (%)", 100),
    "clean_accuracy": ("Holdout accuracy (%)", 100),
    "certified_accuracy": ("Holdout certified accuracy (%)", 100),
}
MOST_PICKERS, IMAGES = 8, 4


def _curves(series: Series) -> pd.DataFrame:
    """Of all its seeds."""
    trainings = [state.training for state in series.states if state.training]
    return pd.concat(series.store.table(training, layout.CURVES).to_pandas() for training in trainings)


def _masks_images(series: Series) -> bool:
    return "fill" in series.states[0].record.train


def _draw_curves(trained: dict[Line, Series], palette: Palette) -> Figure:
    names, panels, starts = short_names(trained, ("sweep", "method")), dict[str, list[Trace]](), set[float]()
    for line, series in trained.items():
        curves = _curves(series)
        for key, (title, scale) in _PANELS.items():
            if key in curves and len(mean := curves.dropna(subset=key).groupby("epoch")[key].mean()):
                if key == "certified_accuracy":
                    title += f"\n{', '.join(curves['certified_by'].dropna().unique())}"
                panels.setdefault(title, []).append(
                    Trace(names[line], palette.hue(line), list(mean.index), list(scale * mean))
                )
        if _masks_images(series) and len(unmasked := curves.query("phase == 'unmasked'")):
            starts.add(unmasked["epoch"].max())
    return chart(panels, "Epoch", None, markers=False, events={"masking starts": starts})


def _draw_picks(trained: dict[Line, Series], heading: str) -> Figure:
    names, columns = short_names(trained, ("sweep", "method")), list[tuple[str, np.ndarray]]()
    for line, series in trained.items():
        training = next(state.training for state in series.states if state.training)
        picks = from_npz(series.store.read(training, layout.PICKS))
        views = picked_views(picks["images"][:IMAGES], picks["boxes"][:IMAGES])[:2]
        title = textwrap.fill(names[line], 16, max_lines=4)
        columns = columns or [("image", picks["images"][:IMAGES])]
        columns += [(title + f"\nview {number}" * (len(views) > 1), view) for number, view in enumerate(views, 1)]
    return gallery(columns, heading)


def training_plots(all_series: list[Series], palette: Palette, merits: dict[Line, float]) -> Iterator[Plot]:
    """`merits` says which lines to keep, if there are too many."""

    def best(lines: list[Line], most: int) -> dict[Line, Series]:
        chosen = best_of_each_hue(lines, palette.hue, lambda line: merits.get(line, -np.inf), most)
        return {line: trained[line] for line in chosen}

    trained = {series.line: series for series in all_series if any(state.training for state in series.states)}
    for (dataset, model), lines in grouped(trained, lambda line: (line.dataset, line.model)).items():
        caption = f"Training {model} on {dataset}, averaged over seeds. Loss and accuracy are of the views trained on."
        caption += " Any holdout's panels are of a part of it." * any(
            trained[line].split == "holdout" or trained[line].sweep.searches for line in lines
        )
        drawn = best(lines, MOST_NAMES)
        left_out = shown_of(len(drawn), len(lines), "lines, the best of each hue")
        yield Plot(
            slug(f"curves {dataset} {model}"), caption, partial(_draw_curves, drawn, palette), "curves", left_out
        )
        if masking := [line for line in lines if _masks_images(trained[line])]:
            drawn = best(masking, min(len({line.strategy for line in masking}), MOST_PICKERS))
            caption = f"The masks that each strategy picks for the same images of {dataset}, once {model} is trained."
            draw = partial(_draw_picks, drawn, f"{dataset} {model}: the masks picked")
            yield Plot(
                slug(f"masks {dataset} {model}"), caption, draw, "masks", shown_of(len(drawn), len(masking), "lines")
            )
