"""A table, whatever it is written as, and numbers and names in words."""

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from tasks.core.hashing import digest_of
from tasks.core.values import Columns
from tasks.evaluations.declarations import PERCENT, Axis, Metric

NAME = "name"
LONGEST_SLUG = 80
MOST_CONDITIONS = 10  # under one table, so that it still fits a page


@dataclass(frozen=True)
class TableEntry:
    text: str
    state: str = "done"
    """done, excluded, failed, unfinished, not-applicable; or name, for text."""
    detail: str = ""
    published: str = ""
    mark: Literal["best", "tied", ""] = ""


@dataclass
class Table:
    name: str
    caption: str
    header: list[tuple[str, ...]]
    """For each column, its headings from the top down. They stand on the bottom line, if others have more."""
    rows: list[list[TableEntry]] = field(default_factory=list)
    records: list[Columns] = field(default_factory=list)
    """The same content as tidy numbers, for the CSV."""
    note: str = ""
    folded: bool = False
    """The page shows only its caption at first."""
    conditions: list[str] = field(default_factory=list)
    """Notes on the data and the models behind its numbers, each a sentence."""

    @property
    def shown_conditions(self) -> list[str]:
        shown, more = self.conditions[:MOST_CONDITIONS], len(self.conditions) - MOST_CONDITIONS
        return [*shown, f"The report's page has {more:,} more of these notes."] if more > 0 else shown

    @property
    def name_columns(self) -> int:
        """How many lead each row."""
        return sum(1 for _ in itertools.takewhile(lambda entry: entry.state == NAME, self.rows[0]))

    @property
    def heading_rows(self) -> list[list[tuple[str, int]]]:
        """From the top down: each heading, with the columns that it spans."""
        depth = max(map(len, self.header))
        padded = [("",) * (depth - len(headings)) + headings for headings in self.header]
        above = [
            [(top[-1], len(list(run))) for top, run in itertools.groupby(column[:level] for column in padded)]
            for level in range(1, depth)
        ]
        return [*above, [(column[-1], 1) for column in padded]]

    @property
    def shown_rows(self) -> list[list[TableEntry]]:
        """A leading name stands only in the first of its rows."""
        shown = [list(row) for row in self.rows]
        for row, here, above in zip(shown[1:], self.rows[1:], self.rows, strict=False):
            for column in range(self.name_columns - 1):
                if here[column].text != above[column].text:
                    break
                row[column] = replace(here[column], text="")
        return shown

    def part(self, rows: slice, columns: list[int]) -> "Table":
        kept = [[row[column] for column in columns] for row in self.rows[rows]]
        return replace(self, header=[self.header[column] for column in columns], rows=kept)

    def drop_repeated(self, *headings: str) -> dict[str, str]:
        """Remove those of these columns that say the same in every row, and return what they said. One name stays."""
        said = {
            column: (heading, texts.pop())
            for column, (*_, heading) in enumerate(self.header)
            if heading in headings and len(texts := {row[column].text for row in self.rows}) == 1
        }
        if said.keys() >= set(range(self.name_columns)):
            said.pop(self.name_columns - 1, None)
        rest = self.part(slice(None), [column for column in range(len(self.header)) if column not in said])
        self.header, self.rows = rest.header, rest.rows
        return {heading: text for heading, text in said.values() if text}

    def state_repeated_once(self, *headings: str) -> None:
        if said := self.drop_repeated(*headings):
            self.caption += f" {capital('; '.join(f'{heading.lower()}: {text}' for heading, text in said.items()))}."


def names(*texts: str) -> list[TableEntry]:
    return [TableEntry(text, NAME) for text in texts]


def titled(declared: Metric | Axis) -> str:
    """The label with its unit."""
    return f"{declared.label} ({declared.unit})" if declared.unit else declared.label


def in_digits(value: float, metric: Metric) -> str:
    return f"{100 * value:.1f}" if metric.unit == PERCENT else f"{value:.4g}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def small(text: str) -> str:
    return text[:1].lower() + text[1:]


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:LONGEST_SLUG] or "x"


def distinct_slug(text: str) -> str:
    """Names in other scripts, and long ones, stay apart."""
    return slug(text) if text.isascii() and len(text) <= LONGEST_SLUG else f"{slug(text)}-{digest_of(text)[:6]}"
