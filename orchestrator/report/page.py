"""Assembles the report: every table and figure as files, and one self-contained page."""

import base64
import io
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from orchestrator.opened import OpenedSweep
from orchestrator.provenance import version
from orchestrator.report.estimates import collect
from orchestrator.report.figures import save_figure
from orchestrator.report.formats import Table, to_csv, to_latex, to_markdown
from orchestrator.report.plots import Plot, plots_for, training_plots
from orchestrator.report.tables import grouped, tables_for
from orchestrator.store.files import Files, StoreError
from orchestrator.sweep_map import FAILED
from tasks.errors import InputError


@dataclass
class _Writer:
    files: Files
    folder: str
    used: Counter[str]

    def _stem(self, kind: str, name: str) -> str:
        self.used[stem := f"{kind}/{name}"] += 1
        return stem + (f"-{self.used[stem]}" if self.used[stem] > 1 else "")

    def table(self, table: Table) -> dict[str, Any]:
        stem = self._stem("tables", table.name)
        for ending, render in (("tex", to_latex), ("md", to_markdown), ("csv", to_csv)):
            self.files.write(f"{self.folder}{stem}.{ending}", render(table).encode())
        return {"table": table, "stem": stem}

    def plot(self, plot: Plot) -> dict[str, Any]:
        stem = self._stem("figures", plot.name)
        rendered = {ending: _render(plot.content, ending) for ending in ("png", "pdf")}
        for ending, data in rendered.items():
            self.files.write(f"{self.folder}{stem}.{ending}", data)
        width = Image.open(io.BytesIO(rendered["png"])).width
        shown = round(width * 0.65) if isinstance(plot.content, Figure) else width
        return {
            "caption": plot.caption,
            "stem": stem,
            "width": shown,
            "png": base64.b64encode(rendered["png"]).decode(),
        }


def _render(content: Figure | Image.Image, ending: str) -> bytes:
    if isinstance(content, Figure):
        return save_figure(content, ending)
    buffer = io.BytesIO()
    content.convert("RGB").save(buffer, ending, **({"quality": 95} if ending == "pdf" else {}))
    return buffer.getvalue()


def write_report(opened: OpenedSweep, folder: Path | None) -> str:
    """Returns the page's location. The store keeps a copy of the page for MLflow, if it can be written."""
    store, sweep, states = opened.store, opened.sweep, opened.states
    in_store = f"sweeps/{sweep.name}/report/"
    if folder is None and store.files.read_only:
        raise InputError(f"the store {store} is read-only. Write the report elsewhere with -o FOLDER.")
    if folder is None:
        store.files.delete(in_store.rstrip("/"))
    writer = _Writer(Files(str(folder)), "", Counter()) if folder else _Writer(store.files, in_store, Counter())
    sections = [
        {
            "title": kind,
            "tables": [writer.table(t) for t in tables_for(sweep, own)],
            "plots": [writer.plot(p) for p in plots_for(own)],
        }
        for kind, own in grouped(collect(store, states), lambda series: series.step.kind).items()
    ]
    if plots := [writer.plot(plot) for plot in training_plots(store, states)]:
        sections.append({"title": "training", "tables": [], "plots": plots})
    setups = {(s.record.names["dataset"], s.record.names["model"]): s.record.facts for s in states}
    images = {
        (s.record.names["dataset"], s.record.names["model"]): metric["n"]
        for s in states
        for manifest in s.manifests.values()
        for metric in manifest.result.get("metrics", ())[:1]
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        name=sweep.name,
        version=version(),
        totals=Counter(state.status for state in states),
        failed=[state for state in states if state.status == FAILED],
        sections=sections,
        setups=setups,
        images=images,
    )
    writer.files.write(f"{writer.folder}index.html", page.encode())
    if folder:
        with suppress(StoreError):
            store.files.write(f"{in_store}index.html", page.encode())
    return f"{writer.files}/{writer.folder}index.html"
