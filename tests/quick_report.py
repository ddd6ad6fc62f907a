"""Writes a sweep's report quickly, for tests that are about its contents and not about how its figures look."""

from pathlib import Path
from unittest import mock

from matplotlib.figure import Figure

from orchestrator.console.terminal import Terminal
from orchestrator.report.page import ReportOptions, write_report
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store.steps import Store


def _save_contents(figure, file, **_):
    """Stand in for `Figure.savefig`, and write the figure's words and numbers instead of rendering them."""
    contents = [[text.get_text() for text in legend.get_texts()] for legend in figure.legends]
    for axes in figure.axes:
        contents += [axes.get_title(), axes.get_xlabel(), axes.get_ylabel()]
        contents += [text.get_text() for text in axes.texts]
        contents += [line.get_xydata().tolist() for line in axes.lines]
        contents += [image.get_array().tobytes() for image in axes.images]
    file.write(repr(contents).encode())


def write_quick_report(folder):
    """Write the report of the sweep `s` into a folder, with its figures built but not rendered, and no MLflow."""
    opened = OpenedSweep.named(Store("results"), "s")
    with mock.patch.object(Figure, "savefig", _save_contents):
        write_report({"s": opened}, ReportOptions(Path(folder), True, 100), Terminal())
