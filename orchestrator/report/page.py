"""Writes a report: each table and figure as its own files, and one HTML page that contains them all."""

import base64
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2

from orchestrator.console.progress import ProgressBars
from orchestrator.console.terminal import Terminal, count
from orchestrator.report.charts import render_figure
from orchestrator.report.contents import Section, build_sections
from orchestrator.report.destination import Destination
from orchestrator.report.formats import to_csv, to_latex, to_markdown
from orchestrator.report.plots import Plot, choose_plots
from orchestrator.report.table import Table
from orchestrator.report.wording import distinct_slug
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store import layout
from orchestrator.store.errors import StoreError
from orchestrator.store.files import Files
from orchestrator.store.provenance import version
from orchestrator.store.states import FAILED
from tasks.core.errors import InputError, some

PIXELS_PER_INCH = 130  # the scale of figures on the HTML page


@dataclass(frozen=True)
class ReportOptions:
    """The user's choices for a report: where to write it, whether to show intervals, and how many figures to draw."""

    folder: Path | None
    """The folder to write to, or None for the report's own folder in the store."""
    intervals: bool
    most_figures: int
    references: frozenset[str] = frozenset()
    """The ids of the cells against which the others are tested."""
    only: str = ""
    """The words that chose a part of the sweep, if the report does not cover all of it."""


class _RenderedTable(NamedTuple):
    table: Table
    stem: str


class _RenderedPlot(NamedTuple):
    plot: Plot
    stem: str
    width: int
    png: str
    """The PNG file in base64, to embed in the page."""


class _RenderedSection(NamedTuple):
    title: str
    tables: list[_RenderedTable]
    plots: list[_RenderedPlot]
    notes: list[str]


@dataclass
class _ReportFiles:
    """A report's files, gathered in memory so that none is written until all are known to be safe to write."""

    report_name: str
    """The start of each LaTeX label, which keeps two reports' tables apart in one paper."""
    contents: dict[str, bytes] = field(default_factory=dict)
    _stems: set[str] = field(default_factory=set)

    def _unused_stem(self, folder: str, name: str) -> str:
        """Reserve a file path without its ending, adding a number to the name if it is already taken."""
        stem = f"{folder}/{name}"
        number = 1
        while stem in self._stems:
            number += 1
            stem = f"{folder}/{name}-{number}"
        self._stems.add(stem)
        return stem

    def add_table(self, table: Table) -> _RenderedTable:
        """Render a table as LaTeX, Markdown and CSV, and add the three files to the report."""
        stem = self._unused_stem("tables", table.name)
        label = f"tab:{distinct_slug(self.report_name)}-{stem.removeprefix('tables/')}"
        for ending, text in (("tex", to_latex(table, label)), ("md", to_markdown(table)), ("csv", to_csv(table))):
            self.contents[f"{stem}.{ending}"] = text.encode(errors="replace")
        return _RenderedTable(table, stem)

    def add_plot(self, plot: Plot) -> _RenderedPlot:
        """Draw a figure as PNG and PDF, and add the two files to the report."""
        stem = self._unused_stem("figures", plot.name)
        figure = plot.draw()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the font may lack a letter of a name
            for ending in ("png", "pdf"):
                self.contents[f"{stem}.{ending}"] = render_figure(figure, ending)
        width = round(figure.get_figwidth() * PIXELS_PER_INCH)
        return _RenderedPlot(plot, stem, width, base64.b64encode(self.contents[f"{stem}.png"]).decode())


def _draw_plots(plots: list[Plot], files: _ReportFiles, most: int, terminal: Terminal) -> dict[int, _RenderedPlot]:
    """Draw at most `most` of these figures and add them to the report's files, showing a progress bar.

    Returns each drawn figure under the key `id(plot)`.
    """
    chosen = {id(plot) for plot in choose_plots(plots, most)}
    message = f"Drawing {count(len(chosen), 'figure')}."
    if len(chosen) < len(plots):
        message += f" {len(plots) - len(chosen):,} more are left out; --figures {len(plots)} draws all."
    terminal.say(message)
    drawn: dict[int, _RenderedPlot] = {}
    with ProgressBars(terminal) as progress:
        for plot in plots:
            if id(plot) in chosen:
                progress.update("figures", f"{len(drawn) + 1} of {len(chosen)}", len(drawn) / len(chosen))
                drawn[id(plot)] = files.add_plot(plot)
    return drawn


def _render_sections(
    sections: list[Section], files: _ReportFiles, most_figures: int, terminal: Terminal
) -> list[_RenderedSection]:
    """Render each section's tables and figures into the report's files, and say if any figures were left out."""
    plots = [plot for section in sections for plot in section.plots]
    drawn = _draw_plots(plots, files, most_figures, terminal)
    rendered = []
    for section in sections:
        notes = list(section.notes)
        left_out = Counter(plot.family or plot.name for plot in section.plots if id(plot) not in drawn)
        if left_out:
            sorts = some((f"{family} ({number:,})" for family, number in left_out.items()), 12)
            notes.append(f"Figures left out: {sorts}. --figures {len(plots)} draws all.")
        tables = [files.add_table(table) for table in section.tables]
        figures = [drawn[id(plot)] for plot in section.plots if id(plot) in drawn]
        rendered.append(_RenderedSection(section.title, tables, figures, notes))
    return rendered


def _render_page(name: str, sweeps: dict[str, OpenedSweep], sections: list[_RenderedSection]) -> bytes:
    """Return the report's HTML page, which opens with a count of the cells by status and the causes of any failures."""
    failed = [
        (sweep_name if len(sweeps) > 1 else "", state)
        for sweep_name, opened in sweeps.items()
        for state in opened.states
        if state.status == FAILED
    ]
    totals = Counter(state.status for opened in sweeps.values() for state in opened.states)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    template = environment.get_template("page.html")
    page = template.render(name=name, version=version(), totals=totals, failed=failed, sections=sections)
    return page.encode(errors="replace")


def write_report(sweeps: dict[str, OpenedSweep], options: ReportOptions, terminal: Terminal) -> str:
    """Write the report of one or more sweeps, and return the location of its HTML page.

    The keys of `sweeps` are the names that the report uses for them. If a whole sweep's report is written to a folder
    of the user's choice, its page is also copied to the store for MLflow to show. That copy is skipped if the store
    cannot be written, or if it would replace a file of the user's.
    """
    name = ", ".join(sweeps)
    stores = [opened.store for opened in sweeps.values()]
    store = stores[0]
    folder = layout.report_folder(name) if len(sweeps) == 1 else layout.comparison_folder(distinct_slug(name))
    in_store = Destination(store.files, f"{folder}/", name, stores)
    if options.folder:
        destination = Destination(Files(str(options.folder)), "", name, stores)
    elif store.files.read_only:
        raise InputError(f"the store {store} is read-only. Write the report elsewhere with -o FOLDER.")
    else:
        destination = in_store
    destination.own_files()  # refuses another sweep's folder before anything is drawn

    cells = sum(len(opened.states) for opened in sweeps.values())
    terminal.say(f"Making the tables for {count(cells, 'cell')}.")
    files = _ReportFiles(f"{name} {options.only}".strip())
    contents = build_sections(sweeps, options.intervals, options.references)
    if options.only:
        contents.insert(0, Section("Selection", notes=[f"This report covers only these cells: {options.only}."]))
    sections = _render_sections(contents, files, options.most_figures, terminal)
    page_file = {layout.REPORT_PAGE: _render_page(name, sweeps, sections)}
    destination.write(files.contents | page_file)
    if options.folder and len(sweeps) == 1 and not options.only:
        with suppress(InputError, StoreError):
            in_store.write(page_file, keep_the_rest=True)
    return f"{destination.folder}/{layout.REPORT_PAGE}"
