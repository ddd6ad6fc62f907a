"""The columns of one evaluation's tables. Their headings say what differs, and the caption says the rest once."""

from dataclasses import dataclass

from orchestrator.report.estimates import Series, grouped
from orchestrator.store.states import NOT_APPLICABLE
from tasks.evaluations.declarations import Declarations

Words = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]
"""A column's words on each of three lines."""


@dataclass(frozen=True)
class Column:
    headings: tuple[str, ...]
    dataset: str
    series: list[Series]


def _finest_setting(all_series: list[Series]) -> str | None:
    """The one with the most levels, which goes on the bottom line."""
    levels = grouped(
        dict.fromkeys(part for series in all_series for part in series.step.parts), lambda part: part.setting
    )
    return max(levels, key=lambda setting: len(levels[setting]), default=None)


def _words(series: Series, declared: Declarations, finest: str | None) -> Words:
    """The data set on top, unless the evaluation declares groups, as Table A1 has."""
    dataset, words = series.line.dataset, dict(series.step.parts)
    if declared.column_groups and words.keys() >= set(declared.column_groups):
        above, below = declared.column_groups
        return (f"{words[above]} {above}", *series.settings((above, below))), (dataset,), (f"{words[below]} {below}",)
    bottom = tuple(part.text for part in series.step.parts if part.setting == finest)
    return (dataset,), tuple(series.settings([finest or ""])), bottom


def columns_of(all_series: list[Series], declared: Declarations) -> tuple[list[Column], list[str]]:
    """The columns, and the settings that they share."""
    # A study that does not apply keeps its levels unresolved, so it heads a column only where nothing else does.
    applied = {series.line.dataset for series in all_series if series.status != NOT_APPLICABLE}
    heading = [s for s in all_series if s.status != NOT_APPLICABLE or s.line.dataset not in applied]
    finest = _finest_setting(heading)
    found = grouped(heading, lambda series: _words(series, declared, finest))
    first = next(iter(found))
    shared = [[word for word in first[line] if all(word in words[line] for words in found)] for line in range(3)]
    lines = [line for line in range(3) if any(set(words[line]) - set(shared[line]) for words in found)]
    places = {
        start: place for place, start in enumerate(dict.fromkeys(words[:n] for words in found for n in (1, 2, 3)))
    }
    columns = []
    for words in sorted(found, key=lambda words: [places[words[:n]] for n in (1, 2, 3)]):
        headings = tuple(", ".join(word for word in words[line] if word not in shared[line]) for line in lines)
        headings = headings if any(headings) or not lines else (*headings[:-1], "default")
        columns.append(Column(headings, found[words][0].line.dataset, found[words]))
    said = [word for line in shared for word in line]
    if len({column.dataset for column in columns}) == 1 and columns[0].dataset in said:
        said.remove(columns[0].dataset)
    return columns, said
