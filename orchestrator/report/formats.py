"""A table, and its LaTeX, Markdown and CSV. Names stay text in each."""

import csv
import io
import itertools
import re
from dataclasses import dataclass, field

from orchestrator.results.export import spreadsheet_text
from tasks.core.values import Columns
from tasks.evaluations.declarations import PERCENT, Axis, Metric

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


@dataclass(frozen=True)
class TableEntry:
    text: str
    state: str = "done"
    """done, excluded, failed, unfinished, not-applicable; or name, for a row's heading."""
    detail: str = ""
    published: str = ""
    bold: bool = False


@dataclass
class Table:
    name: str
    caption: str
    header: list[tuple[str, str]]
    """Each column's group, which may be empty, and its own heading."""
    rows: list[list[TableEntry]] = field(default_factory=list)
    records: list[Columns] = field(default_factory=list)
    """The same content as tidy numbers, for the CSV."""
    note: str = ""

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each run of columns in one group; empty if no column has a group."""
        runs = [(name, len(list(run))) for name, run in itertools.groupby(group for group, _ in self.header)]
        return runs if any(name for name, _ in runs) else []


def titled(declared: Metric | Axis) -> str:
    """The label with its unit."""
    return f"{declared.label} ({declared.unit})" if declared.unit else declared.label


def in_digits(value: float, metric: Metric) -> str:
    return f"{100 * value:.1f}" if metric.unit == PERCENT else f"{value:.4g}"


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:80] or "x"


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in text)


def to_latex(table: Table) -> str:
    def cell(entry: TableEntry) -> str:
        text = _latex(entry.text)
        text = (
            rf"\textbf{{{text}}}" if entry.bold else text if entry.state in ("done", "name") else rf"\textit{{{text}}}"
        )
        extras = [rf"{{\scriptsize {_latex(extra)}}}" for extra in (entry.detail, entry.published) if extra]
        return r"\begin{tabular}[t]{@{}c@{}}" + r"\\[-2pt]".join([text, *extras]) + r"\end{tabular}" if extras else text

    alignment = "".join("l" if entry.state == "name" else "c" for entry in table.rows[0])
    lines = [r"% Needs \usepackage{booktabs} and \usepackage{adjustbox}.", r"\begin{table}", r"\centering"]
    lines += [
        rf"\caption{{{_latex(f'{table.caption} {table.note}'.strip())}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
    ]
    lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    if groups := table.groups:
        lines.append(" & ".join(rf"\multicolumn{{{span}}}{{c}}{{{_latex(name)}}}" for name, span in groups) + r" \\")
        ends = itertools.accumulate(span for _, span in groups)
        lines += [
            rf"\cmidrule(lr){{{end - span + 1}-{end}}}" for (name, span), end in zip(groups, ends, strict=True) if name
        ]
    lines += [" & ".join(_latex(heading) for _, heading in table.header) + r" \\", r"\midrule"]
    lines += [" & ".join(map(cell, row)) + r" \\" for row in table.rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{adjustbox}", r"\end{table}", ""])


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&|~$#!])", r"\\\1", text)


def to_markdown(table: Table) -> str:
    def cell(entry: TableEntry) -> str:
        mark = "**" if entry.bold else "" if entry.state in ("done", "name") else "*"
        return " ".join(
            filter(None, (f"{mark}{_markdown(entry.text)}{mark}", _markdown(entry.detail), _markdown(entry.published)))
        )

    rows = [[_markdown(": ".join(filter(None, column))) for column in table.header]]
    rows.append([":--" if entry.state == "name" else "--:" for entry in table.rows[0]])
    rows += [[cell(entry) for entry in row] for row in table.rows]
    return "\n".join(
        [_markdown(table.caption), "", *(f"| {' | '.join(row)} |" for row in rows), "", _markdown(table.note), ""]
    )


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
