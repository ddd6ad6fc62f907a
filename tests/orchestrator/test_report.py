"""One sweep's report: as files, in LaTeX, in a browser, and in MLflow's UI."""

import csv
import re
import shutil
import subprocess

import mlflow
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import CNN, TINY, command, free_port, run_here
from tests.processes import MASKSWEEP, server

pytestmark = pytest.mark.heavy
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

NAME = "=a<script>&_%$x^$|\\"
FIGURES = 14  # enough for one of each sort


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A partial sweep with a cell of each state, and a hostile name."""
    folder = tmp_path_factory.mktemp("report")
    data = [
        {"name": name, "kind": "digits", "limit": {"train": 16, "eval": size}}
        for name, size in ((NAME, 4), ("more", 8))
    ]
    opened = run_here(
        folder,
        datasets=data,
        models=[TINY, CNN],
        strategies=["rand", "greedy"],
        seeds=[0, 1],
        exclude=[
            {"strategy": "greedy", "dataset": "more"},
            {"strategy": "greedy", "model": "cnn"},
            # Two seeds are needed only for one strategy on the first dataset.
            {"seed": 1, "dataset": "more"},
            {"seed": 1, "strategy": "greedy"},
        ],
        evaluations=[
            {"kind": "certify", "masks": 3, "exhaustive": True},
            {"kind": "patch_drop", "drop": [0, 0.5]},
            {"kind": "feature_drop", "site": [1, 2], "drop": 0.5},
            "attention",
        ],
    )
    certifications = {state.record.label: state.record.evaluations[0].id for state in opened.states}
    failed, unfinished = (certifications[f"more {model} rand seed=0"] for model in ("tiny", "cnn"))
    opened.store.forget(failed)
    opened.store.forget(unfinished)
    opened.store.fail(failed, "<b>out of luck</b>", {})
    assert command("report", "s", "--store", folder / "results", "-o", folder / "out", "--figures", FIGURES).code == 0
    return folder


def test_tables_hold_the_stored_numbers_and_names_stay_text(report):
    tables = report / "out/tables"
    with (tables / "certify-undefended-accuracy.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["status"] for row in rows} == {"done", "excluded", "failed", "unfinished"}
    assert rows[0]["dataset"] == f"'{NAME}"
    stored = pd.read_parquet(report / "results/sweeps/s/results.parquet")
    values = stored.query(
        "dataset == @NAME and model == 'tiny' and strategy == 'rand' and metric == 'undefended_accuracy'"
    )["value"]
    assert [float(rows[0][key]) for key in ("value", "spread", "seeds", "images")] == pytest.approx(
        [values.mean(), values.std(), 2, 4]
    )
    assert (
        r"=a\textless{}script\textgreater{}\&\_\%\$x\textasciicircum{}\$\textbar{}\textbackslash{}"
        in (tables / "certify-certified-accuracy.tex").read_text()
    )
    assert r"=a\<script\>\&\_%\$x^\$\|\\" in (tables / "certify-certified-accuracy.md").read_text()
    figures = {path.stem for path in (report / "out/figures").glob("*.pdf")}
    assert figures == {path.stem for path in (report / "out/figures").glob("*.png")}
    sorts = ("cost", "patch-drop-accuracy", "sites", "curves", "masks", "failures", "attention")
    assert [sort for sort in sorts if not any(sort in name for name in figures)] == []


ARTICLE = r"""\documentclass[twocolumn]{article}
\usepackage{booktabs,adjustbox}
\begin{document}
%s
\end{document}
"""


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, booktabs and adjustbox")
def test_the_tables_fit_a_two_column_article(report):
    tables = sorted(report.glob("out/tables/*.tex"))
    body = "".join(
        rf"Table~\ref{{tab:s-{table.stem}}}. \input{{out/tables/{table.stem}}}\clearpage " for table in tables
    )
    (report / "paper.tex").write_text(ARTICLE % body)
    for _ in range(2):
        done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=report, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout
    assert len(tables) > 8, done.stdout
    assert not re.search(rb"Overfull|too large|undefined|multiply", done.stdout)


def test_the_report_belongs_to_the_sweep(report):
    client = mlflow.MlflowClient(f"sqlite:///{report}/results/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("s").experiment_id])
    (holder,) = [run for run in runs if "report.html" in [file.path for file in client.list_artifacts(run.info.run_id)]]
    assert holder.info.run_name == "report of s"
    assert sum("masksweep.cell" in run.data.tags for run in runs) == 7


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        options = [only_loopback, "--disable-gpu", "--disable-software-rasterizer"]  # an emulated GPU is slow
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1600, "height": 1000}, reduced_motion="reduce") as opened:
        yield opened


@needs_chromium
def test_the_page_in_a_browser(report, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((report / "out/index.html").as_uri())
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == FIGURES
    text = page.inner_text("body")
    assert NAME in text
    assert "<b>out of luck</b>" in text
    assert not page.locator("script").count()
    states = ("done", "excluded", "failed", "unfinished", "not-applicable")
    entries = [page.locator(f"td.{state}").first for state in states]
    assert len({entry.evaluate("entry => getComputedStyle(entry).background") for entry in entries}) == len(states)
    assert len([url for url in requests if not url.startswith("data:")]) == 1


@needs_chromium
def test_what_ui_prints_leads_to_runs_a_series_and_the_report(report, page):
    expect.set_options(timeout=90_000)
    port = free_port()
    with server(MASKSWEEP, "ui", "--port", port, port=port, cwd=report) as ui:
        runs, its_report = re.findall(r"http://\S+", ui.text)
        page.goto(runs)
        for name in ("more tiny rand seed=0", "more cnn rand seed=0"):
            page.get_by_role("row").filter(has_text=name).get_by_role("checkbox").first.check()
        page.get_by_role("button", name="Compare", exact=True).click()
        expect(page.locator("body")).to_contain_text(re.compile("Comparing 2 Runs.*patch_drop/50pct", re.S))

        page.goto(f"{runs}&compareRunsMode=CHART")
        page.get_by_placeholder("Search metric charts").fill("series/patch_drop")
        expect(page.locator(".scatterlayer .js-line").nth(1)).to_be_attached()

        page.goto(its_report)
        expect(page.frame_locator("iframe").get_by_role("heading", name="Set-up")).to_be_attached()
