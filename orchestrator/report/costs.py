"""Plots accuracy against its cost: the time and forward passes of training, and the forward passes of certifying."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure

from orchestrator.report.captions import describe_images
from orchestrator.report.charts import SHAPES, Point, Trace, line_chart, scatter_chart
from orchestrator.report.configurations import Configuration, short_names
from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.headline import Headline
from orchestrator.report.palette import Palette, best_of_each_hue
from orchestrator.report.plots import MOST_NAMES, Plot, best_only_note, chart_plots, evenly_spaced, split_panels
from orchestrator.report.wording import join_sentences, join_with_and, slug, subset_note, upper_first
from orchestrator.store import layout
from orchestrator.store.steps import Manifest, Store
from tasks.core.arrays import from_npz
from tasks.evaluations.phrases import phrase

MOST_EVALUATIONS = 3


def training_passes(store: Store, training: Manifest) -> float:
    """Return the total number of forward passes that a finished training used, counting a backward pass as two.

    So a view of an image that is trained on counts as three, and one that the mask search only scores counts as one.
    """
    if "passes" in training.result:
        return training.result["passes"]
    masked_views = from_npz(store.read(training, layout.PICKS))["boxes"].shape[1]
    total = 0.0
    for point in store.table(training, layout.CURVES).to_pylist():
        if point["loss"] is None:
            views_trained = 0
        elif point["phase"] == "masked":
            views_trained = masked_views
        else:
            views_trained = 1
        total += point["images"] * (point["search_passes"] + 3 * views_trained)
    return total


def _cost_plots(
    headline: Headline, name: str, costs: dict[Configuration, float], x_label: str, against: str
) -> Iterator[Plot]:
    """Yield charts of the main metric against a cost of training, with a point for each configuration.

    If there are too many configurations to name, the legend names only what each colour stands for, usually a strategy.
    """
    results = [result for result in headline.estimates if result.config in costs]
    evaluations = list(dict.fromkeys(result.settings_label for result in results))
    shown = evenly_spaced(evaluations, MOST_EVALUATIONS)
    names = headline.legend_names(list(costs))
    crowded = len(set(names.values())) > MOST_NAMES
    if crowded:
        names = {config: headline.palette.hue_name(config) for config in costs}
    groups = grouped(
        (result for result in results if result.settings_label in shown),
        lambda result: (headline.panel_title(result.config, result.settings_label), names[result.config]),
    )
    panels: dict[str, list[Trace]] = {}
    for (title, label), group in groups.items():
        trace = headline.trace(label, [(costs[result.config], result) for result in group], joined=False)
        panels.setdefault(title, []).append(replace(trace, low=None, high=None) if crowded else trace)
    draw = partial(line_chart, x_label=x_label, y_label=headline.axis_label)
    caption = headline.caption(against, intervals=not crowded)
    left_out = subset_note(len(shown), len(evaluations), "evaluations")
    return chart_plots(slug(f"{headline.kind} {name}"), caption, panels, draw, headline.sign, left_out)


def training_cost_plots(headline: Headline) -> Iterator[Plot]:
    """Yield charts of an evaluation's main metric against the forward passes and the time that training took."""
    seconds = {}
    trained = {}
    for config, result in {result.config: result for result in headline.estimates}.items():
        if mean := result.training_mean("seconds"):
            seconds[config] = mean
            trained[config] = result
    if len(trained) < 2:
        return
    passes = {}
    for config, result in trained.items():
        per_seed = [training_passes(result.store, training) for training in result.trainings]
        passes[config] = sum(per_seed) / len(per_seed)
    unit, divisor = ("millions", 1e6) if max(passes.values()) > 2e6 else ("thousands", 1e3)
    against = "the total forward passes of training, including the mask search (a backward pass counts as two)"
    scaled = {config: value / divisor for config, value in passes.items()}
    yield from _cost_plots(headline, "passes", scaled, f"Training passes ({unit})", against)
    unit, divisor = ("h", 3600) if max(seconds.values()) > 7200 else ("s", 1)
    scaled = {config: value / divisor for config, value in seconds.items()}
    yield from _cost_plots(headline, "cost", scaled, f"Training time ({unit})", "measured training time")


def _cost_setting(result: PooledResult) -> str | None:
    return result.evaluation.defence.cost_setting if result.evaluation.defence else None


def _defence_name(result: PooledResult) -> str:
    """Return a legend's name for the defence that a result certifies, leaving out the settings of the attack.

    A setting that trades accuracy for cost is named without its value, which is printed beside the point.
    """
    parts = [part for part in result.evaluation.parts if part.setting not in ("patch", "patches", "shape", "asked")]
    words = [part.setting if part.setting == _cost_setting(result) else phrase(part) for part in parts]
    return ", ".join([result.evaluation_name, *words])


def _guarantee(result: PooledResult) -> str:
    defence = result.evaluation.defence
    return upper_first(defence.promise) if defence else ""


def _certified_percent(result: PooledResult) -> tuple[float, float, float] | None:
    """Return a result's certified accuracy and the two ends of its confidence interval in percent, if it has any."""
    defence = result.evaluation.defence
    estimate = result.estimate(defence.metric) if defence else None
    if estimate is None:
        return None
    return 100 * estimate.value, 100 * (estimate.low or 0), 100 * (estimate.high or 0)


def _draw_defences(panels: dict[str, list[PooledResult]], names: dict[Configuration, str], palette: Palette) -> Figure:
    points: dict[str, list[Point]] = {title: [] for title in panels}
    for title, results in panels.items():
        for result in results:
            defence = result.evaluation.defence
            percents = _certified_percent(result)
            if defence and percents:
                passes = defence.cost.of(result.views_per_image())
                hue = palette.hue(result.config)
                level = defence.settings[defence.cost_setting] if defence.cost_setting else None
                points[title].append(Point(names[result.config], hue, _defence_name(result), passes, *percents, level))
    return scatter_chart(points, "Forward passes per image", "Certified accuracy (%)")


def defence_plots(results: list[PooledResult], palette: Palette) -> Iterator[Plot]:
    """Yield charts that compare defences by certified accuracy and by forward passes per image, for each dataset.

    Defences share a panel only if their certificates guarantee the same thing.
    """
    certified = {result: percents[0] for result in results if (percents := _certified_percent(result))}
    for dataset, on_dataset in grouped(certified, lambda result: result.config.dataset).items():
        if len(on_dataset) < 2:
            continue
        by_config = grouped(on_dataset, lambda result: result.config)
        merits = {config: max(certified[result] for result in group) for config, group in by_config.items()}
        configs = best_of_each_hue(merits, palette.hue, merits.__getitem__, MOST_NAMES)
        all_defences = list(dict.fromkeys(map(_defence_name, on_dataset)))
        defences = evenly_spaced(all_defences, len(SHAPES))
        left_out = join_sentences(
            best_only_note(len(configs), len(merits)), subset_note(len(defences), len(all_defences), "defences")
        )
        caption = (
            "Certified accuracy, with 95% confidence intervals, against the mean cost of certifying an image, on "
            f"{describe_images(on_dataset)}. One forward pass is the whole model run on a whole image, so a masked "
            "view that drops tokens or reuses blocks counts as a fraction of a pass. Double masking stops at the "
            "first misclassified view, so a model that certifies fewer images also costs less."
        )
        settings = sorted(set(filter(None, map(_cost_setting, on_dataset))))
        if settings:
            caption += f" The numbers along a line are values of {join_with_and(settings)}."
        kept = [result for result in on_dataset if result.config in configs and _defence_name(result) in defences]
        for panels in split_panels(grouped(kept, _guarantee)):
            draw = partial(_draw_defences, panels, short_names(configs), palette)
            yield Plot(slug(f"defences {dataset}"), caption, draw, "defences", left_out)
