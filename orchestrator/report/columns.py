"""Arranges an evaluation's results into table columns, with headings that name only the settings that differ."""

from dataclasses import dataclass

from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.store.states import NOT_APPLICABLE
from tasks.evaluations.declarations import Declarations
from tasks.evaluations.phrases import phrase

HeadingWords = tuple[tuple[str, ...], ...]
"""The words that describe a column, for each of the header's three rows from the top down."""
_HEADER_ROWS = range(3)


@dataclass(frozen=True)
class Column:
    """One column of a results table: the results that share a dataset and the settings of their evaluation."""

    headings: tuple[str, ...]
    dataset: str
    results: list[PooledResult]


def _most_varied_setting(results: list[PooledResult]) -> str | None:
    """Return the evaluation setting that takes the most different values, which belongs in the lowest header row."""
    parts = dict.fromkeys(
        part for result in results for part in result.evaluation.parts if part.setting not in result.row_settings
    )
    levels = grouped(parts, lambda part: part.setting)
    return max(levels, key=lambda setting: len(levels[setting]), default=None)


def _heading_words(result: PooledResult, declared: Declarations, bottom_setting: str | None) -> HeadingWords:
    """Return the words that describe a result's table column, divided among three header rows.

    The dataset goes in the top row, unless the evaluation declares its own grouping of columns.
    """
    dataset = result.config.dataset
    texts = {part.setting: phrase(part) for part in result.evaluation.parts}
    if declared.column_groups and texts.keys() >= set(declared.column_groups):
        above, below = declared.column_groups
        top = (texts[above], *result.setting_words(without=(above, below)))
        return top, (dataset,), (texts[below],)
    bottom = tuple(phrase(part) for part in result.evaluation.parts if part.setting == bottom_setting)
    middle = tuple(result.column_words(without=bottom_setting))
    return (dataset,), middle, bottom


def _in_header_order(columns: list[HeadingWords]) -> list[HeadingWords]:
    """Sort table columns so that those which share a heading in an upper header row are next to each other.

    Headings keep the order in which they first appear.
    """

    def prefixes(words: HeadingWords) -> list[HeadingWords]:
        return [words[: row + 1] for row in _HEADER_ROWS]

    first_seen = dict.fromkeys(prefix for words in columns for prefix in prefixes(words))
    places = {prefix: place for place, prefix in enumerate(first_seen)}
    return sorted(columns, key=lambda words: [places[prefix] for prefix in prefixes(words)])


def arrange_columns(results: list[PooledResult], declared: Declarations) -> tuple[list[Column], list[str]]:
    """Group one kind of evaluation's results into table columns.

    Returns the columns, and the settings that all of them share, which belong in the caption rather than the header.
    """
    # An evaluation that does not apply has unresolved settings, so it heads a column only if nothing else does.
    datasets_evaluated = {result.config.dataset for result in results if result.status != NOT_APPLICABLE}
    results = [
        result
        for result in results
        if result.status != NOT_APPLICABLE or result.config.dataset not in datasets_evaluated
    ]
    bottom_setting = _most_varied_setting(results)
    by_words = grouped(results, lambda result: _heading_words(result, declared, bottom_setting))
    first = next(iter(by_words))
    shared = [[word for word in first[row] if all(word in words[row] for words in by_words)] for row in _HEADER_ROWS]
    varying_rows = [row for row in _HEADER_ROWS if any(set(words[row]) - set(shared[row]) for words in by_words)]
    columns = []
    for words in _in_header_order(list(by_words)):
        headings = [", ".join(word for word in words[row] if word not in shared[row]) for row in varying_rows]
        if headings and not any(headings):
            headings[-1] = "default"
        columns.append(Column(tuple(headings), by_words[words][0].config.dataset, by_words[words]))
    shared_settings = [word for words in shared for word in words]
    if len({column.dataset for column in columns}) == 1 and columns[0].dataset in shared_settings:
        shared_settings.remove(columns[0].dataset)  # the caption names the dataset anyway
    return columns, shared_settings
