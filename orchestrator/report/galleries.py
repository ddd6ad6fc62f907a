"""Plots example images that one trained model certifies and another does not."""

from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from orchestrator.console.terminal import count
from orchestrator.report.configurations import short_names
from orchestrator.report.estimates import PooledResult
from orchestrator.report.headline import Headline
from orchestrator.report.palette import Palette
from orchestrator.report.plots import Plot, evenly_spaced
from orchestrator.report.ranking import PairedTest, Ranking
from orchestrator.report.sheets import Strip, sheet
from orchestrator.report.wording import slug, subset_note
from tasks.evaluations.misses import MISSES_FILE, Miss, read_misses

MOST_GALLERIES = 4
MOST_PICTURES = 8


class _Examples(NamedTuple):
    """One part of a gallery: pictures of images that `result` fails to certify and another result certifies."""

    heading: str
    result: PooledResult
    misses: list[Miss]


def _certified_only_by(first: PooledResult, second: PooledResult, metric: str) -> set[str]:
    """Return the images that `first` certifies and `second` does not, going by the first finished seed of each."""
    first_scores = first.scores_of(first.first_manifest)[metric]
    second_scores = second.scores_of(second.first_manifest)[metric]
    return set(first_scores.index[first_scores == 1]) & set(second_scores.index[second_scores == 0])


def _saved_misses(result: PooledResult) -> list[Miss]:
    """Return the pictures that an evaluation saved of the images that it came closest to certifying."""
    if MISSES_FILE not in result.first_manifest.files:
        return []
    return read_misses(result.store.read(result.first_manifest, MISSES_FILE))


def _draw_gallery(groups: list[_Examples]) -> Figure:
    strips = []
    for heading, result, misses in groups:
        labels = result.image_labels()
        above = [
            f"{result.class_name(labels[miss.image])}\n\u2192 {result.class_name(miss.prediction)}" for miss in misses
        ]
        rows = [[miss.pixels(masked) for miss in misses] for masked in (False, True)]
        strips.append(Strip(heading, rows, above))
    return sheet(strips)


def _pair_to_show(ranking: Ranking, palette: Palette) -> PairedTest:
    """Choose two results to compare in a figure of example images, and return the significance test between them.

    One is the ranking's best result. The other is the best result that the report draws in a different hue, which
    usually means another strategy. If all have the same hue, it is the runner-up.
    """
    other_hues = (test for test in ranking.tests if palette.hue(test.other.config) != palette.hue(test.best.config))
    return next(other_hues, ranking.tests[0])


def gallery_plots(headline: Headline, rankings: list[Ranking]) -> tuple[list[Plot], list[str]]:
    """Return figures of example images that one of the two best strategies certifies and the other does not.

    Returns:
        The figures, and a note for each comparison that has no figure because no pictures of its images were saved.
    """
    plots = []
    notes = []
    decided = [ranking for ranking in rankings if ranking.best]
    shown = evenly_spaced(decided, MOST_GALLERIES)
    for ranking in shown:
        pair = _pair_to_show(ranking, headline.palette)
        names = short_names([pair.best.config, pair.other.config])
        headings = []
        groups = []
        for winner, loser in ((pair.best, pair.other), (pair.other, pair.best)):
            images = _certified_only_by(winner, loser, headline.name)
            heading = (
                f"{names[winner.config]} certifies {count(len(images), 'image')} that {names[loser.config]} does not"
            )
            headings.append(heading)
            misses = [miss for miss in _saved_misses(loser) if miss.image in images]
            if misses:
                groups.append(_Examples(heading, loser, evenly_spaced(misses, MOST_PICTURES)))
        config = pair.best.config
        subject = f"{config.dataset}, {config.model}, {pair.best.settings_label}"
        caption = f"{subject}, first seed: {'; '.join(headings)}."
        if groups:
            caption += (
                " Each example is shown unmasked and under masks that make the model fail. An arrow leads from its"
                " true class to the prediction."
            )
            left_out = subset_note(len(shown), len(decided), "comparisons as galleries")
            name = slug(f"gallery {config.dataset} {config.model} {pair.best.settings_in_file_names}")
            plots.append(Plot(name, caption, partial(_draw_gallery, groups), "gallery", left_out))
        elif MISSES_FILE in pair.other.first_manifest.files:
            notes.append(f"{caption} None of these images is among the near misses that were saved as pictures.")
        else:
            notes.append(
                f"{caption} An earlier release saved no pictures of them; run with --redo {headline.kind} to get some."
            )
    return plots, notes
