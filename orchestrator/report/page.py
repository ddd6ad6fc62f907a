"""Assembles the report: every table and figure as files, and one self-contained page."""

import base64
import io
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from orchestrator.report.estimates import collect
from orchestrator.report.figures import save_figure
from orchestrator.report.formats import Table, to_csv, to_latex, to_markdown
from orchestrator.report.plots import Plot, defence_plots, plots_for, training_plots
from orchestrator.report.searches import search_plots, search_tables
from orchestrator.report.tables import grouped, tables_for
from orchestrator.results.opened import OpenedSweep
from orchestrator.results.searches import search_results
from orchestrator.store import layout
from orchestrator.store.files import Files, StoreError
from orchestrator.store.provenance import version
from orchestrator.store.states import FAILED
from tasks.core.errors import InputError


class _SavedTable(NamedTuple):
    table: Table
    stem: str


class _SavedPlot(NamedTuple):
    caption: str
    stem: str
    width: int
    png: str
    """In base64."""


class _Section(NamedTuple):
    title: str
    tables: list[_SavedTable]
    plots: list[_SavedPlot]


@dataclass
class _Writer:
    files: Files
    folder: str
    used: Counter[str]

    def _stem(self, kind: str, name: str) -> str:
        self.used[stem := f"{kind}/{name}"] += 1
        return stem + (f"-{self.used[stem]}" if self.used[stem] > 1 else "")

    def table(self, table: Table) -> _SavedTable:
        stem = self._stem("tables", table.name)
        for ending, render in (("tex", to_latex), ("md", to_markdown), ("csv", to_csv)):
            self.files.write(f"{self.folder}{stem}.{ending}", render(table).encode())
        return _SavedTable(table, stem)

    def plot(self, plot: Plot) -> _SavedPlot:
        stem = self._stem("figures", plot.name)
        rendered = {ending: _render(plot.content, ending) for ending in ("png", "pdf")}
        for ending, data in rendered.items():
            self.files.write(f"{self.folder}{stem}.{ending}", data)
        width = Image.open(io.BytesIO(rendered["png"])).width
        shown = round(width * 0.65) if isinstance(plot.content, Figure) else width
        return _SavedPlot(plot.caption, stem, shown, base64.b64encode(rendered["png"]).decode())


def _render(content: Figure | Image.Image, ending: str) -> bytes:
    if isinstance(content, Figure):
        return save_figure(content, ending)
    buffer = io.BytesIO()
    content.convert("RGB").save(buffer, ending, **({"quality": 95} if ending == "pdf" else {}))
    return buffer.getvalue()


def write_report(opened: OpenedSweep, folder: Path | None) -> str:
    """Returns the page's location. The store keeps a copy of the page for MLflow, if it can be written."""
    store, sweep = opened.store, opened.sweep
    states = [state for state in opened.states if not state.record.candidate]
    in_store = f"{layout.report_folder(sweep.name)}/"
    if folder is None and store.files.read_only:
        raise InputError(f"the store {store} is read-only. Write the report elsewhere with -o FOLDER.")
    if folder is None:
        store.files.delete(layout.report_folder(sweep.name))
    writer = _Writer(Files(str(folder)), "", Counter()) if folder else _Writer(store.files, in_store, Counter())
    sections, all_series = [], collect(store, states)
    if searches := search_results(sweep, opened.states):
        tables = [writer.table(table) for table in search_tables(searches)]
        sections.append(_Section("search", tables, [writer.plot(plot) for plot in search_plots(store, searches)]))
    defended = [series for series in all_series if opened.declarations(series.step.kind).against_passes]
    for kind, own in grouped(all_series, lambda series: series.step.kind).items():
        declared = opened.declarations(kind)
        tables = [writer.table(table) for table in tables_for(sweep, own, declared)]
        sections.append(_Section(kind, tables, [writer.plot(plot) for plot in plots_for(own, declared)]))
    if plots := [writer.plot(plot) for plot in defence_plots(defended)]:
        sections.append(_Section("defences", [], plots))
    if plots := [writer.plot(plot) for plot in training_plots(store, states)]:
        sections.append(_Section("training", [], plots))
    setups = {(s.record.names["dataset"], s.record.names["model"]): s.record.facts for s in states}
    images = {
        (s.record.names["dataset"], s.record.names["model"]): metric["n"]
        for s in states
        for manifest in s.manifests.values()
        for metric in manifest.result.get("metrics", [])[:1]
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        name=sweep.name,
        version=version(),
        totals=Counter(state.status for state in opened.states),
        failed=[state for state in opened.states if state.status == FAILED],
        sections=sections,
        setups=setups,
        images=images,
    )
    writer.files.write(f"{writer.folder}{layout.REPORT_PAGE}", page.encode())
    if folder:
        with suppress(StoreError):
            store.files.write(layout.report_page(sweep.name), page.encode())
    return f"{writer.files}/{writer.folder}{layout.REPORT_PAGE}"
