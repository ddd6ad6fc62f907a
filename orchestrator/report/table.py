"""The contents of a report's table, independent of whether it is written as HTML, LaTeX, Markdown or CSV."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Literal

from orchestrator.report.wording import upper_first
from tasks.core.values import Columns

NAME = "name"
MOST_CONDITIONS = 10  # notes under one table, so that it still fits on a page


@dataclass(frozen=True)
class TableEntry:
    """The text at one row and column of a table, with any small print under it and how to highlight it."""

    text: str
    state: str = "done"
    """For a result: done, excluded, failed, unfinished or not-applicable. For a name or other words: `NAME`."""
    detail: str = ""
    """Small print, such as a confidence interval."""
    published: str = ""
    """Small print that gives a paper's value."""
    mark: Literal["best", "tied", ""] = ""
    always_shown: bool = False
    """Whether a name is printed even where it repeats the one above, as a setting's value must be."""


@dataclass
class Table:
    """A table in a report: its caption, headings, rows and notes, and the unrounded numbers for its CSV file."""

    name: str
    """The name of its files, without their ending."""
    caption: str
    header: list[tuple[str, ...]]
    """Each column's headings from the top down. A column with fewer headings than others has them at the bottom."""
    rows: list[list[TableEntry]] = field(default_factory=list)
    records: list[Columns] = field(default_factory=list)
    """The rows of the CSV file."""
    note: str = ""
    folded: bool = False
    """Whether the HTML page shows only the caption until the reader opens the table."""
    conditions: list[str] = field(default_factory=list)
    """Sentences about the data and models that the numbers were measured with."""

    @property
    def shown_conditions(self) -> list[str]:
        """As many notes on the data and models as fit under the table, followed by a count of any others."""
        shown = self.conditions[:MOST_CONDITIONS]
        if len(self.conditions) > MOST_CONDITIONS:
            shown.append(f"The report's HTML page has {len(self.conditions) - MOST_CONDITIONS:,} more of these notes.")
        return shown

    @property
    def name_columns(self) -> int:
        """The number of columns at the left of the table that hold names rather than numbers."""
        return sum(1 for _ in itertools.takewhile(lambda entry: entry.state == NAME, self.rows[0]))

    @property
    def heading_rows(self) -> list[list[tuple[str, int]]]:
        """The table's header rows from the top down, each a list of headings with the number of columns they span."""
        depth = max(map(len, self.header))
        padded = [("",) * (depth - len(headings)) + headings for headings in self.header]
        rows = []
        for level in range(1, depth):
            runs = itertools.groupby(headings[:level] for headings in padded)
            rows.append([(headings[-1], len(list(run))) for headings, run in runs])
        rows.append([(headings[-1], 1) for headings in padded])
        return rows

    @property
    def shown_rows(self) -> list[list[TableEntry]]:
        """The table's rows as printed, with leading names left blank where they repeat the row above."""
        shown = [list(row) for row in self.rows]
        for shown_row, row, above in zip(shown[1:], self.rows[1:], self.rows, strict=False):
            for column in range(self.name_columns - 1):
                if row[column].text != above[column].text or row[column].always_shown:
                    break
                shown_row[column] = replace(row[column], text="")
        return shown

    def part(self, rows: slice, columns: list[int]) -> "Table":
        """Return a copy of the table with only the given rows and columns."""
        kept = [[row[column] for column in columns] for row in self.rows[rows]]
        return replace(self, header=[self.header[column] for column in columns], rows=kept)

    def remove_column(self, column: int) -> None:
        """Remove the column with this index from the header and from every row."""
        del self.header[column]
        for row in self.rows:
            del row[column]

    def drop_constant_columns(self, *headings: str) -> dict[str, str]:
        """Remove each of the columns with these headings that has the same text in every row.

        Returns the text of each removed column, by its heading. At least one column that labels the rows is kept.
        """
        constant = {}
        for column, (*_, heading) in enumerate(self.header):
            if heading in headings and len({row[column].text for row in self.rows}) == 1:
                constant[column] = (heading, self.rows[0][column].text)
        if constant.keys() >= set(range(self.name_columns)):
            constant.pop(self.name_columns - 1, None)
        rest = self.part(slice(None), [column for column in range(len(self.header)) if column not in constant])
        self.header = rest.header
        self.rows = rest.rows
        return {heading: text for heading, text in constant.values() if text}

    def move_constants_to_caption(self, *headings: str) -> None:
        """Remove any column with one of these headings whose text never varies, and add that text to the caption."""
        constants = self.drop_constant_columns(*headings)
        if constants:
            sentence = "; ".join(f"{heading.lower()}: {text}" for heading, text in constants.items())
            self.caption += f" {upper_first(sentence)}."


def name_entries(*texts: str) -> list[TableEntry]:
    """Return table entries for texts that are names rather than numbers, and so are aligned to the left."""
    return [TableEntry(text, NAME) for text in texts]
