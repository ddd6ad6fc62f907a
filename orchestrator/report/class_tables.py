"""Builds the tables that break an evaluation's main metric down by class."""

import pandas as pd

from orchestrator.report.captions import describe_images
from orchestrator.report.conditions import conditions_among, conditions_of_result
from orchestrator.report.configurations import short_names
from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.headline import Headline
from orchestrator.report.palette import best_of_each_hue
from orchestrator.report.plots import evenly_spaced
from orchestrator.report.table import Table, TableEntry, name_entries
from orchestrator.report.wording import format_value, join_sentences, slug, subset_note
from tasks.core.values import Columns

MOST_EVALUATIONS = 2
MOST_COLUMNS = 8
MOST_CLASSES = 30


def _csv_records(metric: str, results: list[PooledResult], means: pd.DataFrame, counts: pd.DataFrame) -> list[Columns]:
    """Return the CSV rows of a table of one metric by class: one row for each class of each result.

    `means` holds the metric's values and `counts` the numbers of images. Both have a row per class and a column per
    result.
    """
    records: list[Columns] = []
    for number, result in enumerate(results):
        note = " ".join(conditions_of_result(result))
        records += [
            {
                **result.config.columns,
                "evaluation": result.evaluation.title,
                "metric": metric,
                "label": label,
                "class_name": results[0].class_name(label),
                "value": value,
                "images": images,
                "note": note,
            }
            for label, value, images in zip(means.index, means[number], counts[number], strict=True)
            if images
        ]
    return records


def _class_table(headline: Headline, results: list[PooledResult]) -> Table | None:
    """Build a table of the main metric by class, for results of one evaluation on the same images.

    Returns None if there are fewer than two classes.
    """
    first = results[0]
    labels = first.image_labels()  # used for all the results, whose models may number the classes differently
    scores = pd.DataFrame({number: result.scores[headline.name] for number, result in enumerate(results)})
    by_class = scores.reindex(labels.index).groupby(labels.to_numpy())
    means = by_class.mean()
    counts = by_class.count()
    if len(means) < 2:
        return None
    merits = {result: headline.sign * headline.estimates[result].value for result in results}
    kept = best_of_each_hue(
        results, lambda result: headline.palette.hue(result.config), merits.__getitem__, MOST_COLUMNS
    )
    shown = means[[results.index(result) for result in kept]]
    if len(kept) > 1:
        interest = shown.max(axis=1) - shown.min(axis=1)
        chosen_classes = "classes: those where the columns differ most"
    else:
        interest = -headline.sign * shown.iloc[:, 0]
        chosen_classes = "classes: the worst"

    names = short_names([result.config for result in results])
    table = Table(
        slug(f"{headline.kind} by class {first.config.dataset} {first.settings_in_file_names}"),
        f"{headline.axis_label} by class, on {describe_images(results)}. Evaluation: {first.description}.",
        [("Class",), ("Images",), *((names[result.config],) for result in kept)],
        records=_csv_records(headline.name, results, means, counts),
        folded=True,
        conditions=conditions_among(results),
    )
    for label in sorted(interest.sort_values(ascending=False, kind="stable").index[:MOST_CLASSES]):
        values = ["" if pd.isna(value) else format_value(value, headline.metric) for value in shown.loc[label]]
        images = f"{counts.loc[label].max():,}"
        table.rows.append([*name_entries(first.class_name(label)), TableEntry(images), *map(TableEntry, values)])
    table.note = join_sentences(
        subset_note(len(table.rows), len(means), chosen_classes),
        subset_note(len(kept), len(results), "configurations: the best of each strategy or model"),
    )
    if table.note:
        table.note += " The CSV file has all of them."
    images_per_class = table.drop_constant_columns("Images").get("Images")
    if images_per_class:
        table.note = join_sentences(f"Images per class: {images_per_class}.", table.note)
    return table


def class_tables(headline: Headline) -> tuple[list[Table], list[str]]:
    """Return tables of the main metric by class for each dataset, and a note if some evaluations were left out.

    At most two evaluations of a dataset get a table: normally the first and the last. If there are more than three, as
    with a range of patch sizes, the middle one takes the place of the first.
    """
    tables: list[Table] = []
    total = 0
    for same_images in grouped(headline.estimates, lambda result: (result.config.dataset, result.fingerprint)).values():
        evaluations = list(grouped(same_images, lambda result: result.settings_label).values())
        total += len(evaluations)
        if len(evaluations) > MOST_EVALUATIONS + 1:
            evaluations = evaluations[len(evaluations) // 2 :]
        for results in evenly_spaced(evaluations, MOST_EVALUATIONS):
            if table := _class_table(headline, results):
                tables.append(table)
    notes = []
    if 0 < len(tables) < total:
        notes.append(
            f"{len(tables)} of {total:,} evaluations have a table by class. For the others, masksweep export writes "
            "every image's class and result."
        )
    return tables, notes
