"""Plots what happened in training: loss and accuracy by epoch, and the masks that each strategy chooses."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orchestrator.report.charts import Trace, line_chart
from orchestrator.report.configurations import Configuration, short_names
from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.palette import Palette, best_of_each_hue
from orchestrator.report.plots import MOST_NAMES, Plot, best_only_note
from orchestrator.report.sheets import image_columns
from orchestrator.report.wording import slug, subset_note
from orchestrator.store import layout
from tasks.core.arrays import from_npz
from tasks.core.pictures import picked_views

_PANELS = {  # by column of the stored curves: the panel's title, and the factor that converts to its unit
    "loss": ("Training loss", 1),
    "accuracy": ("Training accuracy (%)", 100),
    "clean_accuracy": ("Holdout accuracy (%)", 100),
    "certified_accuracy": ("Holdout certified accuracy (%)", 100),
}
MOST_STRATEGIES = 8
EXAMPLE_IMAGES = 4


def _stored_curves(result: PooledResult) -> pd.DataFrame:
    """Return the training curves of all a result's seeds in one table."""
    return pd.concat(result.store.table(training, layout.CURVES).to_pandas() for training in result.trainings)


def _masks_images(result: PooledResult) -> bool:
    return "fill" in result.states[0].record.train


def _draw_curves(trained: dict[Configuration, PooledResult], palette: Palette) -> Figure:
    names = short_names(trained, ("sweep", "method"))
    panels: dict[str, list[Trace]] = {}
    masking_starts = set[float]()
    for config, result in trained.items():
        curves = _stored_curves(result)
        for column, (title, scale) in _PANELS.items():
            if column not in curves:
                continue
            mean = curves.dropna(subset=column).groupby("epoch")[column].mean()
            if mean.empty:
                continue
            if column == "certified_accuracy":
                title += f"\n{', '.join(curves['certified_by'].dropna().unique())}"
            trace = Trace(names[config], palette.hue(config), list(mean.index), list(scale * mean))
            panels.setdefault(title, []).append(trace)
        unmasked = curves[curves["phase"] == "unmasked"]
        if _masks_images(result) and len(unmasked):
            masking_starts.add(unmasked["epoch"].max())
    return line_chart(panels, "Epoch", None, markers=False, events={"masking starts": masking_starts})


def _draw_chosen_masks(trained: dict[Configuration, PooledResult], heading: str) -> Figure:
    names = short_names(trained, ("sweep", "method"))
    columns: list[tuple[str, np.ndarray]] = []
    for config, result in trained.items():
        picks = from_npz(result.store.read(result.trainings[0], layout.PICKS))
        images = picks["images"][:EXAMPLE_IMAGES]
        if not columns:
            columns.append(("image", images))
        views = picked_views(images, picks["boxes"][:EXAMPLE_IMAGES])[:2]
        title = textwrap.fill(names[config], 16, max_lines=4)
        for number, view in enumerate(views, 1):
            columns.append((f"{title}\nview {number}" if len(views) > 1 else title, view))
    return image_columns(columns, heading)


def training_plots(results: list[PooledResult], palette: Palette, merits: dict[Configuration, float]) -> Iterator[Plot]:
    """Yield the training curves and a picture of each strategy's masks, for each dataset and model.

    `merits` scores each configuration, and higher is better. If a figure has no room for all configurations, it shows
    the best of those that share a hue in `palette`, which usually means the best of each strategy.
    """
    trained = {
        replace(result.config, dataset=result.trained_on) if result.is_elsewhere else result.config: result
        for result in results
        if result.trainings
    }

    def best(configs: list[Configuration], most: int) -> dict[Configuration, PooledResult]:
        chosen = best_of_each_hue(configs, palette.hue, lambda config: merits.get(config, -np.inf), most)
        return {config: trained[config] for config in chosen}

    for (dataset, model), configs in grouped(trained, lambda config: (config.dataset, config.model)).items():
        caption = (
            f"Training curves of {model} on {dataset}, averaged over seeds. Training loss and accuracy are measured "
            "on the images as trained on, with any masks applied."
        )
        if any(trained[config].split == "holdout" or trained[config].sweep.studies for config in configs):
            caption += " Any holdout accuracy is measured on a part of the holdout."
        drawn = best(configs, MOST_NAMES)
        draw = partial(_draw_curves, drawn, palette)
        yield Plot(slug(f"curves {dataset} {model}"), caption, draw, "curves", best_only_note(len(drawn), len(configs)))

        masking = [config for config in configs if _masks_images(trained[config])]
        if masking:
            drawn = best(masking, min(len({config.strategy for config in masking}), MOST_STRATEGIES))
            caption = f"The masks that each strategy chooses for the same images of {dataset}, once {model} is trained."
            draw = partial(_draw_chosen_masks, drawn, f"{dataset} {model}: the masks that each strategy chooses")
            left_out = subset_note(len(drawn), len(masking), "configurations")
            yield Plot(slug(f"masks {dataset} {model}"), caption, draw, "masks", left_out)
