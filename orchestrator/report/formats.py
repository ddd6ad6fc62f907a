"""Writes a report's table as LaTeX, Markdown or CSV, escaping users' names so that none is read as markup."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator

from orchestrator.report.table import NAME, Table, TableEntry
from orchestrator.results.export import spreadsheet_text

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\u00b1": r"$\pm$",
    "\u2020": r"\dag{}",
    "\u2013": "--",
    "\u00d7": r"$\times$",
    "\u2192": r"$\rightarrow$",
    "\u2212": "$-$",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi "
_GREEK += "o pi rho varsigma sigma tau upsilon phi chi psi omega"
# In Unicode's order, from alpha. LaTeX has no omicron.
_LATEX |= {chr(0x3B1 + place): f"$\\{name}$" for place, name in enumerate(_GREEK.split()) if name != "o"}
_LAST_LATIN_LETTER = "\u017f"
_LATEX_MARKS = {"best": "textbf", "tied": "underline"}
# The room in a two-column article, in characters and lines of \small type.
COLUMN_WIDTH = 58
PAGE_WIDTH = 135
PAGE_LINES = 40


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char if char.isprintable() else " ") for char in text)


def _lacks_result(entry: TableEntry) -> bool:
    return entry.state not in ("done", NAME)


def _latex_entry(entry: TableEntry) -> str:
    """Return one table entry as LaTeX, highlighted if need be, with any small print stacked under it."""
    text = _latex(entry.text)
    if entry.mark:
        text = rf"\{_LATEX_MARKS[entry.mark]}{{{text}}}"
    elif _lacks_result(entry):
        text = rf"\textit{{{text}}}"
    small_print = [rf"{{\scriptsize {_latex(extra)}}}" for extra in (entry.detail, entry.published) if extra]
    if not small_print:
        return text
    return r"\begin{tabular}[t]{@{}c@{}}" + r"\\[-1pt]".join([text, *small_print]) + r"\end{tabular}"


def _column_widths(table: Table) -> list[float]:
    """Estimate the printed width of each of a table's columns, in characters."""
    headings = [[len(text) / span for text, span in row for _ in range(span)] for row in table.heading_rows]
    entries = [
        [max(len(entry.text), 0.75 * len(entry.detail), 0.75 * len(entry.published)) for entry in row]
        for row in table.rows
    ]
    return [2 + max(column) for column in zip(*headings, *entries, strict=True)]


def _split_to_fit_pages(table: Table) -> Iterator[Table]:
    """Split a table into parts that each fit on a printed page, repeating the columns of names in every part.

    Columns under the same heading are kept together where they fit.
    """
    widths = _column_widths(table)
    name_columns = list(range(table.name_columns))
    room = max(PAGE_WIDTH - sum(widths[: len(name_columns)]), PAGE_WIDTH / 2)

    def fits(columns: list[int]) -> bool:
        return sum(widths[column] for column in columns) <= room

    def groups_that_fit(columns: list[int], depth: int) -> Iterator[list[int]]:
        if len(columns) <= 1 or fits(columns):
            yield columns
            return
        # Once its headings have run out, each column is a group of its own.
        for _, group in itertools.groupby(columns, lambda column: (*table.header[column], column)[:depth]):
            yield from groups_that_fit(list(group), depth + 1)

    blocks: list[list[int]] = [[]]
    for group in groups_that_fit(list(range(len(name_columns), len(widths))), 1):
        if blocks[-1] and not fits(blocks[-1] + group):
            blocks.append([])
        blocks[-1] += group
    lines_per_row = max(1 + bool(entry.detail) + bool(entry.published) for row in table.rows for entry in row)
    pages = math.ceil(len(table.rows) * lines_per_row / PAGE_LINES)
    rows_per_page = math.ceil(len(table.rows) / pages)
    for block, start in itertools.product(blocks, range(0, len(table.rows), rows_per_page)):
        yield table.part(slice(start, start + rows_per_page), name_columns + block)


def _tabular(table: Table) -> Iterator[str]:
    """Yield the lines of a table's LaTeX `tabular` environment."""
    alignments = "".join("l" if entry.state == NAME else "c" for entry in table.rows[0])
    yield rf"\begin{{tabular}}{{{alignments}}}"
    yield r"\toprule"
    *above, bottom = table.heading_rows
    for row in above:
        yield " & ".join(rf"\multicolumn{{{span}}}{{c}}{{{_latex(text)}}}" for text, span in row) + r" \\"
        ends = itertools.accumulate(span for _, span in row)
        yield "".join(
            rf"\cmidrule(lr){{{end - span + 1}-{end}}}" for (text, span), end in zip(row, ends, strict=True) if text
        )
    yield " & ".join(_latex(text) for text, _ in bottom) + r" \\"
    yield r"\midrule"
    for entries in table.shown_rows:
        line = " & ".join(map(_latex_entry, entries)) + r" \\"
        if any(entry.detail or entry.published for entry in entries):
            line += r" \addlinespace[2pt]"
        yield line
    yield r"\bottomrule"
    yield r"\end{tabular}"


def to_latex(table: Table, label: str) -> str:
    """Return a table as LaTeX for a two-column article, with `label` as its cross-reference.

    A wide table spans both columns, and one that is too large for a page continues in further floats.
    """
    parts = list(_split_to_fit_pages(table))
    environment = "table*" if any(sum(_column_widths(part)) > COLUMN_WIDTH for part in parts) else "table"
    lines = [r"% Needs \usepackage{booktabs} and \usepackage{adjustbox}."]
    for number, part in enumerate(parts, 1):
        if number == 1:
            caption = _latex(f"{table.caption} {table.note}".strip())
            part_label = label
        else:
            caption = rf"Table~\ref{{{label}}}, continued."
            part_label = f"{label}-part-{number}"
        lines += [
            rf"\begin{{{environment}}}",
            r"\centering\setlength{\belowcaptionskip}{4pt}",
            rf"\caption{{{caption}}}",
            rf"\label{{{part_label}}}",
            r"\small\setlength{\tabcolsep}{4pt}",
            r"\begin{adjustbox}{max width=\linewidth}",
            *filter(None, _tabular(part)),
            r"\end{adjustbox}",
        ]
        if number == 1 and table.conditions:
            notes = r"\par ".join(map(_latex, table.shown_conditions))
            lines.append(rf"\par\smallskip{{\footnotesize\raggedright {notes}\par}}")
        lines.append(rf"\end{{{environment}}}")
        if number % 12 == 0:
            lines.append(r"\clearpage")  # LaTeX can hold only a few floats before it places them
    text = "\n".join([*lines, ""])
    if max(text) > _LAST_LATIN_LETTER:
        return f"% Some names are not in Latin letters: use XeLaTeX or LuaLaTeX, with a font that has them.\n{text}"
    return text


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&|~$#!])", r"\\\1", text)


def _markdown_entry(entry: TableEntry) -> str:
    text = _markdown(entry.text)
    if entry.mark == "best":
        text = f"**{text}**"
    elif entry.mark == "tied":
        text = f"<ins>{text}</ins>"
    elif _lacks_result(entry):
        text = f"*{text}*"
    return " ".join(filter(None, (text, _markdown(entry.detail), _markdown(entry.published))))


def to_markdown(table: Table) -> str:
    """Return a table as Markdown, with its caption above and its notes below."""
    rows = [
        [_markdown(", ".join(filter(None, headings))) for headings in table.header],
        [":--" if entry.state == NAME else "--:" for entry in table.rows[0]],
        *([_markdown_entry(entry) for entry in row] for row in table.shown_rows),
    ]
    lines = [_markdown(table.caption), "", *(f"| {' | '.join(row)} |" for row in rows), "", _markdown(table.note), ""]
    if table.conditions:
        lines += [*(f"- {_markdown(note)}" for note in table.shown_conditions), ""]
    return "\n".join(lines)


def to_csv(table: Table) -> str:
    """Return a table's unrounded numbers as CSV, with text escaped so that a spreadsheet cannot run it as a formula."""
    out = io.StringIO()
    columns = list(dict.fromkeys(key for record in table.records for key in record))
    writer = csv.DictWriter(out, columns, lineterminator="\n")
    writer.writeheader()
    for record in table.records:
        writer.writerow(
            {key: spreadsheet_text(value) if isinstance(value, str) else value for key, value in record.items()}
        )
    return out.getvalue()
