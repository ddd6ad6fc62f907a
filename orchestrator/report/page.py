"""Writes a report: every table and figure as files, and one self-contained page."""

import base64
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2

from orchestrator.console.progress import CellProgress
from orchestrator.console.terminal import Terminal, count
from orchestrator.report.contents import Section, sections_of
from orchestrator.report.destination import Destination
from orchestrator.report.figures import save_figure
from orchestrator.report.formats import to_csv, to_latex, to_markdown
from orchestrator.report.plots import Plot, within
from orchestrator.report.table import Table, distinct_slug
from orchestrator.results.opened import OpenedSweep
from orchestrator.store import layout
from orchestrator.store.errors import StoreError
from orchestrator.store.files import Files
from orchestrator.store.provenance import version
from orchestrator.store.states import FAILED
from tasks.core.errors import InputError, some

PIXELS_AN_INCH = 130  # on the page


@dataclass(frozen=True)
class ReportOptions:
    folder: Path | None
    """Default: in the store."""
    intervals: bool
    most_figures: int


class _SavedTable(NamedTuple):
    table: Table
    stem: str


class _SavedPlot(NamedTuple):
    plot: Plot
    stem: str
    width: int
    png: str
    """In base64."""


class _SavedSection(NamedTuple):
    title: str
    tables: list[_SavedTable]
    plots: list[_SavedPlot]
    notes: list[str]


@dataclass
class _Writer:
    """Collects a report's files. None is written until all of them are known to be safe to write."""

    report: str
    """Its name, which keeps its labels apart from another report's in one paper."""
    contents: dict[str, bytes] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def _stem(self, kind: str, name: str) -> str:
        stems = (f"{kind}/{name}{f'-{number}' * (number > 1)}" for number in range(1, len(self.used) + 2))
        self.used.add(stem := next(stem for stem in stems if stem not in self.used))
        return stem

    def table(self, table: Table) -> _SavedTable:
        stem = self._stem("tables", table.name)
        label = f"tab:{distinct_slug(self.report)}-{stem.removeprefix('tables/')}"
        for ending, text in (("tex", to_latex(table, label)), ("md", to_markdown(table)), ("csv", to_csv(table))):
            self.contents[f"{stem}.{ending}"] = text.encode(errors="replace")
        return _SavedTable(table, stem)

    def plot(self, plot: Plot) -> _SavedPlot:
        stem, figure = self._stem("figures", plot.name), plot.draw()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a letter that the font lacks
            rendered = {ending: save_figure(figure, ending) for ending in ("png", "pdf")}
        for ending, data in rendered.items():
            self.contents[f"{stem}.{ending}"] = data
        width = round(figure.get_figwidth() * PIXELS_AN_INCH)
        return _SavedPlot(plot, stem, width, base64.b64encode(rendered["png"]).decode())


def _save(sections: list[Section], writer: _Writer, most_figures: int, terminal: Terminal) -> list[_SavedSection]:
    plots = [plot for section in sections for plot in section.plots]
    chosen, saved = {id(plot) for plot in within(plots, most_figures)}, dict[int, _SavedPlot]()
    more = f" {len(plots) - len(chosen):,} more are left out; --figures {len(plots)} draws all." * (
        len(chosen) < len(plots)
    )
    terminal.say(f"Drawing {count(len(chosen), 'figure')}.{more}")
    with CellProgress(terminal) as progress:
        for plot in (plot for plot in plots if id(plot) in chosen):
            progress.update("figures", f"{len(saved) + 1} of {len(chosen)}", len(saved) / len(chosen))
            saved[id(plot)] = writer.plot(plot)
    done = []
    for section in sections:
        absent = Counter(plot.family or plot.name for plot in section.plots if id(plot) not in chosen)
        sorts = some((f"{number:,} of {family}" for family, number in absent.items()), 12)
        notes = section.notes + [f"Figures left out: {sorts}. --figures {len(plots)} draws all."] * bool(absent)
        drawn = [saved[id(plot)] for plot in section.plots if id(plot) in chosen]
        done.append(_SavedSection(section.title, list(map(writer.table, section.tables)), drawn, notes))
    return done


def write_report(sweeps: dict[str, OpenedSweep], options: ReportOptions, terminal: Terminal) -> str:
    """Of one sweep or several, by what they are to be called. Returns the page's location.

    The store keeps a copy of one sweep's page for MLflow, if it can be written and replaces nothing of the user's.
    """
    store, name = next(iter(sweeps.values())).store, ", ".join(sweeps)
    in_store = layout.report_folder(name) if len(sweeps) == 1 else layout.comparison_folder(distinct_slug(name))
    if options.folder is None and store.files.read_only:
        raise InputError(f"the store {store} is read-only. Write the report elsewhere with -o FOLDER.")
    stores = [opened.store for opened in sweeps.values()]
    files, prefix = (Files(str(options.folder)), "") if options.folder else (store.files, f"{in_store}/")
    destination = Destination(files, prefix, name, stores)
    destination.own_files()  # another sweep's folder is refused before anything is drawn
    states = [(called, state) for called, opened in sweeps.items() for state in opened.states]
    terminal.say(f"Making the tables of {count(len(states), 'cell')}.")
    sections, writer = sections_of(sweeps, options.intervals), _Writer(name)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        name=name,
        version=version(),
        totals=Counter(state.status for _, state in states),
        failed=[(called * (len(sweeps) > 1), state) for called, state in states if state.status == FAILED],
        sections=_save(sections, writer, options.most_figures, terminal),
    )
    page_file = {layout.REPORT_PAGE: page.encode(errors="replace")}
    destination.write(writer.contents | page_file)
    if options.folder and len(sweeps) == 1:
        with suppress(InputError, StoreError):
            Destination(store.files, f"{in_store}/", name, stores).write(page_file, keep_the_rest=True)
    return f"{destination.folder}/{layout.REPORT_PAGE}"
