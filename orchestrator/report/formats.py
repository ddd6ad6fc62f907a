"""A table as LaTeX, Markdown and CSV. Names stay text in each."""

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
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi "
_GREEK += "o pi rho varsigma sigma tau upsilon phi chi psi omega"
# In Unicode's order, from alpha. LaTeX has no omicron.
_LATEX |= {chr(0x3B1 + place): f"$\\{name}$" for place, name in enumerate(_GREEK.split()) if name != "o"}
_LAST_LATIN_LETTER = "\u017f"
_LATEX_MARKS = {"best": "textbf", "tied": "underline"}
# In characters and lines of \small type, in a two-column article.
COLUMN_WIDTH, PAGE_WIDTH, PAGE_LINES = 58, 135, 40


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char if char.isprintable() else " ") for char in text)


def _latex_entry(entry: TableEntry) -> str:
    command = _LATEX_MARKS.get(entry.mark) or ("" if entry.state in ("done", NAME) else "textit")
    text = rf"\{command}{{{_latex(entry.text)}}}" if command else _latex(entry.text)
    extras = [rf"{{\scriptsize {_latex(extra)}}}" for extra in (entry.detail, entry.published) if extra]
    return r"\begin{tabular}[t]{@{}c@{}}" + r"\\[-1pt]".join([text, *extras]) + r"\end{tabular}" if extras else text


def _widths(table: Table) -> list[float]:
    """Of each column in characters, roughly."""
    spanned = [[len(text) / span for text, span in row for _ in range(span)] for row in table.heading_rows]
    entries = [[max(len(e.text), 0.75 * len(e.detail), 0.75 * len(e.published)) for e in row] for row in table.rows]
    return [2 + max(column) for column in zip(*spanned, *entries, strict=True)]


def _parts(table: Table) -> Iterator[Table]:
    """Each fits a page. Columns are parted between the largest groups that are narrow enough."""
    widths, leading = _widths(table), list(range(table.name_columns))
    room = max(PAGE_WIDTH - sum(widths[: len(leading)]), PAGE_WIDTH / 2)

    def units(columns: list[int], depth: int) -> Iterator[list[int]]:
        if len(columns) <= 1 or sum(widths[column] for column in columns) <= room:
            yield columns
        else:  # below its headings, a column goes by its number
            for _, group in itertools.groupby(columns, lambda column: (*table.header[column], column)[:depth]):
                yield from units(list(group), depth + 1)

    blocks: list[list[int]] = [[]]
    for unit in units(list(range(len(leading), len(widths))), 1):
        if blocks[-1] and sum(widths[column] for column in blocks[-1] + unit) > room:
            blocks.append([])
        blocks[-1] += unit
    lines = max(1 + bool(entry.detail) + bool(entry.published) for row in table.rows for entry in row)
    step = math.ceil(len(table.rows) / math.ceil(len(table.rows) * lines / PAGE_LINES))
    for block, start in itertools.product(blocks, range(0, len(table.rows), step)):
        yield table.part(slice(start, start + step), leading + block)


def _tabular(table: Table) -> Iterator[str]:
    yield rf"\begin{{tabular}}{{{''.join('l' if entry.state == NAME else 'c' for entry in table.rows[0])}}}"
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
        gap = r" \addlinespace[2pt]" * any(entry.detail or entry.published for entry in entries)
        yield " & ".join(map(_latex_entry, entries)) + r" \\" + gap
    yield from (r"\bottomrule", r"\end{tabular}")


def to_latex(table: Table, label: str) -> str:
    """A wide table spans both columns of an article, and one too large for a page goes on in further floats."""
    parts, lines = list(_parts(table)), [r"% Needs \usepackage{booktabs} and \usepackage{adjustbox}."]
    environment = "table*" if any(sum(_widths(part)) > COLUMN_WIDTH for part in parts) else "table"
    for number, part in enumerate(parts, 1):
        caption = (
            _latex(f"{table.caption} {table.note}".strip()) if number == 1 else rf"Table~\ref{{{label}}}, continued."
        )
        lines += [
            rf"\begin{{{environment}}}",
            r"\centering\setlength{\belowcaptionskip}{4pt}",
            rf"\caption{{{caption}}}",
        ]
        lines += [rf"\label{{{label}{f'-part-{number}' * (number > 1)}}}", r"\small\setlength{\tabcolsep}{4pt}"]
        lines += [r"\begin{adjustbox}{max width=\linewidth}", *filter(None, _tabular(part)), r"\end{adjustbox}"]
        if number == 1 and table.conditions:
            notes = r"\par ".join(map(_latex, table.shown_conditions))
            lines.append(rf"\par\smallskip{{\footnotesize\raggedright {notes}\par}}")
        lines += [rf"\end{{{environment}}}", *[r"\clearpage"] * (number % 12 == 0)]  # LaTeX queues few floats
    text = "\n".join([*lines, ""])
    if max(text) > _LAST_LATIN_LETTER:
        return f"% Some names are not in Latin letters: use XeLaTeX or LuaLaTeX, with a font that has them.\n{text}"
    return text


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&|~$#!])", r"\\\1", text)


def to_markdown(table: Table) -> str:
    def cell(entry: TableEntry) -> str:
        plain = "{}" if entry.state in ("done", NAME) else "*{}*"
        text = {"best": "**{}**", "tied": "<ins>{}</ins>"}.get(entry.mark, plain).format(_markdown(entry.text))
        return " ".join(filter(None, (text, _markdown(entry.detail), _markdown(entry.published))))

    rows = [[_markdown(", ".join(filter(None, column))) for column in table.header]]
    rows.append([":--" if entry.state == NAME else "--:" for entry in table.rows[0]])
    rows += [[cell(entry) for entry in row] for row in table.shown_rows]
    lines = [_markdown(table.caption), "", *(f"| {' | '.join(row)} |" for row in rows), "", _markdown(table.note), ""]
    if table.conditions:
        lines += [*(f"- {_markdown(note)}" for note in table.shown_conditions), ""]
    return "\n".join(lines)


def to_csv(table: Table) -> str:
    out = io.StringIO()
    writer = csv.DictWriter(
        out, list(dict.fromkeys(key for record in table.records for key in record)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(
        {k: spreadsheet_text(v) if isinstance(v, str) else v for k, v in record.items()} for record in table.records
    )
    return out.getvalue()
