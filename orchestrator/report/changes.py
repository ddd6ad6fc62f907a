"""What changed, and where: a metric by class, and the images that one line certifies and another does not."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from orchestrator.console.terminal import count
from orchestrator.report.conditions import conditions_among, conditions_of_series
from orchestrator.report.curves import Headline
from orchestrator.report.estimates import Series, grouped, short_names
from orchestrator.report.palette import best_of_each_hue
from orchestrator.report.plots import Plot, shown_of, spread_out
from orchestrator.report.ranking import Ranking
from orchestrator.report.sheets import Strip, sheet
from orchestrator.report.table import Table, TableEntry, capital, in_digits, names, slug, titled
from orchestrator.report.tables import images_of
from orchestrator.store import layout
from tasks.evaluations.misses import MISSES_FILE, Miss, read_misses

MOST_CONDITIONS, MOST_LINES, MOST_CLASSES = 2, 8, 30
MOST_GALLERIES, MOST_PICTURES = 4, 8


def _labels(series: Series) -> pd.Series:
    """By image."""
    rows = series.store.table(series.first, layout.ROWS).select(["image", "label"]).drop_null()
    labels = pd.Series(rows["label"].to_numpy(), rows["image"].to_pylist())
    return labels[~labels.index.duplicated()]


def _class_table(headline: Headline, own: list[Series]) -> Table | None:
    """For series of one evaluation and the same images. Their models may number the classes differently."""
    labels = _labels(own[0])
    scores = pd.DataFrame({number: series.scores[headline.name] for number, series in enumerate(own)})
    by_class = scores.reindex(labels.index).groupby(labels.to_numpy())
    means, counts = by_class.mean(), by_class.count()
    if len(means) < 2:
        return None
    merits = {series: headline.sign * headline.estimates[series].value for series in own}
    kept = best_of_each_hue(own, lambda series: headline.palette.hue(series.line), merits.__getitem__, MOST_LINES)
    shown, called = means[[own.index(series) for series in kept]], short_names([series.line for series in own])
    interest = shown.max(axis=1) - shown.min(axis=1) if len(kept) > 1 else -headline.sign * shown.iloc[:, 0]
    first = own[0]
    caption = f"{capital(titled(headline.metric))} by class, on {images_of(own)}."
    caption += f" Evaluation: {', '.join([headline.kind, *first.settings()])}."
    header: list[tuple[str, ...]] = [("Class",), ("Images",), *((called[series.line],) for series in kept)]
    table = Table(
        slug(f"{headline.kind} by class {first.line.dataset} {first.condition}"), caption, header, folded=True
    )
    table.conditions = conditions_among(own)
    for label in sorted(interest.sort_values(ascending=False, kind="stable").index[:MOST_CLASSES]):
        values = [TableEntry("" if pd.isna(value) else in_digits(value, headline.metric)) for value in shown.loc[label]]
        table.rows.append([*names(first.class_name(label)), TableEntry(f"{counts.loc[label].max():,}"), *values])
    for number, series in enumerate(own):
        about = series.line.columns | {"evaluation": series.step.title, "metric": headline.name}
        note = {"note": " ".join(conditions_of_series(series))}
        table.records += [
            about | {"label": label, "class_name": first.class_name(label), "value": value, "images": images} | note
            for label, value, images in zip(means.index, means[number], counts[number], strict=True)
            if images
        ]
    which = "classes: those where the columns differ most" if len(kept) > 1 else "classes: the worst"
    notes = shown_of(len(table.rows), len(means), which), shown_of(len(kept), len(own), "lines, the best of each hue")
    table.note = " ".join(filter(None, (*notes, "The CSV has all." * any(notes))))
    if each := table.drop_repeated("Images").get("Images"):
        table.note = f"Images of each class: {each}. {table.note}".strip()
    return table


def class_tables(headline: Headline) -> tuple[list[Table], list[str]]:
    """For each data set, and a note of any left out. Of many evaluations it takes the middle one and the last."""
    tables, total = list[Table](), 0
    for same_images in grouped(headline.estimates, lambda series: (series.line.dataset, series.fingerprint)).values():
        conditions = list(grouped(same_images, lambda series: series.condition).values())
        later = conditions[len(conditions) // 2 :] if len(conditions) > MOST_CONDITIONS + 1 else conditions
        tables += filter(None, (_class_table(headline, own) for own in spread_out(later, MOST_CONDITIONS)))
        total += len(conditions)
    note = f"{len(tables)} of {total:,} evaluations have a table by class. masksweep export gives every image's class."
    return tables, [note] * (0 < len(tables) < total)


def _only_first(first: Series, second: Series, metric: str) -> set[str]:
    """The images that the first's first seed certifies, and the second's does not."""
    ours, theirs = (series.scores_of(series.first)[metric] for series in (first, second))
    return set(ours.index[ours == 1]) & set(theirs.index[theirs == 0])


def _misses(series: Series) -> list[Miss]:
    return read_misses(series.store.read(series.first, MISSES_FILE)) if MISSES_FILE in series.first.files else []


def _draw_gallery(strips: list[tuple[str, Series, list[Miss]]]) -> Figure:
    drawn = []
    for heading, series, misses in strips:
        labels = _labels(series)
        above = [
            f"{series.class_name(labels[miss.image])}\n\u2192 {series.class_name(miss.prediction)}" for miss in misses
        ]
        drawn.append(Strip(heading, [[miss.pixels(masked) for miss in misses] for masked in (False, True)], above))
    return sheet(drawn)


def gallery_plots(headline: Headline, rankings: list[Ranking]) -> tuple[list[Plot], list[str]]:
    """The best against the next best of another hue, and what could not be drawn."""
    plots, notes, hue = [], [], headline.palette.hue
    decided = [ranking for ranking in rankings if ranking.best]
    for ranking in (shown := spread_out(decided, MOST_GALLERIES)):
        test = next((one for one in ranking.tests if hue(one.other.line) != hue(one.best.line)), ranking.tests[0])
        called, strips, counts = short_names([test.best.line, test.other.line]), [], []
        for winner, loser in ((test.best, test.other), (test.other, test.best)):
            images = _only_first(winner, loser, headline.name)
            counts.append(
                f"{called[winner.line]} certifies {count(len(images), 'image')} that {called[loser.line]} does not"
            )
            if misses := [miss for miss in _misses(loser) if miss.image in images]:
                strips.append((counts[-1], loser, spread_out(misses, MOST_PICTURES)))
        line = test.best.line
        about = f"{line.dataset}, {line.model}, {test.best.condition}"
        caption = f"{about}, first seed: {'; '.join(counts)}."
        if strips:
            caption += " Some are shown as they are and under the masks that fail, with an arrow to the prediction."
            left_out = shown_of(len(shown), len(decided), "comparisons, in all")
            plots.append(Plot(slug(f"gallery {about}"), caption, partial(_draw_gallery, strips), "gallery", left_out))
        else:
            older = MISSES_FILE not in test.other.first.files
            remedy = f"An earlier release kept no pictures of them; run with --redo {headline.kind} to get some."
            notes.append(
                f"{caption} {remedy if older else 'None is among the nearest misses that were kept as pictures.'}"
            )
    return plots, notes
