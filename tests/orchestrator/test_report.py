import csv
import itertools
import re
import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from orchestrator.report.estimates import Line, Series, collect, compare
from orchestrator.report.tables import tables_for
from orchestrator.results.opened import OpenedSweep
from orchestrator.store.sweep_map import EvaluationRecord
from tasks.evaluations.published import PUBLISHED
from tasks.evaluations.salient_drop import SalientDrop
from tests.helpers import CNN, TINY, command, free_port, run_here
from tests.processes import MASKSWEEP, server

NAME = "=a<script>&_%$x^$|\\"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A partial sweep with a cell of each state, and a hostile name."""
    folder = tmp_path_factory.mktemp("report")
    data = [
        {"name": name, "kind": "digits", "limit": {"train": 16, "eval": size}}
        for name, size in ((NAME, 12), ("more", 16))
    ]
    opened = run_here(
        folder,
        datasets=data,
        models=[TINY, CNN],
        strategies=["rand", "greedy"],
        seeds=[0, 1],
        exclude=[{"dataset": "more", "strategy": "greedy"}],
        evaluations=[
            {"kind": "certify", "masks": 3, "exhaustive": True},
            {"kind": "patch_drop", "drop": [0, 0.5]},
            {"kind": "feature_drop", "site": [1, 2], "drop": 0.5},
            "attention",
        ],
    )
    failed, unfinished = (
        [s.record.evaluations[0].id for s in opened.states if s.record.label.startswith(f"more {m}")]
        for m in ("tiny", "cnn")
    )
    for step in failed + unfinished:
        opened.store.forget(step)
    opened.store.fail(failed[0], "<b>out of luck</b>", {})
    assert command("report", "s", "--store", folder / "results", "-o", folder / "out").code == 0
    return folder


@pytest.mark.heavy
def test_tables_hold_the_stored_numbers_and_names_stay_text(report):
    tables = report / "out/tables"
    with (tables / "certify-undefended-accuracy.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["status"] for row in rows} == {"done", "excluded", "failed", "unfinished"} and rows[0][
        "dataset"
    ] == f"'{NAME}"
    stored = pd.read_parquet(report / "results/sweeps/s/results.parquet")
    values = stored.query(
        "dataset == @NAME and model == 'tiny' and strategy == 'rand' and metric == 'undefended_accuracy'"
    )["value"]
    assert [float(rows[0][key]) for key in ("value", "spread", "seeds", "images")] == pytest.approx(
        [values.mean(), values.std(), 2, 12]
    )
    assert (
        r"=a\textless{}script\textgreater{}\&\_\%\$x\textasciicircum{}\$\textbar{}\textbackslash{}"
        in (tables / "certify-certified-accuracy.tex").read_text()
    )
    assert r"=a\<script\>\&\_%\$x^\$\|\\" in (tables / "certify-certified-accuracy.md").read_text()
    figures = {path.stem for path in (report / "out/figures").glob("*.pdf")}
    assert figures == {path.stem for path in (report / "out/figures").glob("*.png")}
    assert all(
        any(word in name for name in figures)
        for word in ("cost", "patch-drop-accuracy", "sites", "curves", "masks", "failures", "attention")
    )


@pytest.mark.heavy
def test_mlflow_gets_the_report(report):
    client = mlflow.MlflowClient(f"sqlite:///{report}/results/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("s").experiment_id])
    assert (
        len(runs) == 12
        and sum("report.html" in [file.path for file in client.list_artifacts(run.info.run_id)] for run in runs) == 1
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.heavy
def test_the_page_in_a_browser(report):
    with sync_playwright() as playwright:
        page, requests = (
            playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
            ).new_page(),
            [],
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto((report / "out/index.html").as_uri())
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (
            page.evaluate("[...document.images].every(image => image.naturalWidth > 0) && document.images.length") > 8
        )
        assert (
            NAME in page.inner_text("body")
            and "<b>out of luck</b>" in page.inner_text("body")
            and not page.locator("script").count()
        )
        states = ("done", "excluded", "failed", "unfinished", "not-applicable")
        assert (
            len(
                {
                    page.locator(f"td.{state}").first.evaluate("cell => getComputedStyle(cell).background")
                    for state in states
                }
            )
            == 5
        )
        assert len([url for url in requests if not url.startswith("data:")]) == 1


@pytest.mark.heavy
def test_ui_serves_the_runs_at_the_address_it_prints(report):
    port = free_port()
    with server(MASKSWEEP, "ui", "s", "--port", port, port=port, cwd=report) as ui:
        client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
        experiment = client.get_experiment_by_name("s").experiment_id
        assert f":{port}/#/experiments/{experiment}/runs" in ui.text and len(client.search_runs([experiment])) == 12


def test_a_table_states_shared_settings_once_and_has_no_idle_column(here):
    corners = ["top_left", "top_right"]
    attention = {"kind": "attention", "under": "corner", "corner": corners}
    opened = run_here(models=[TINY, CNN], strategies=None, evaluations=[attention])
    (table,) = tables_for(opened.sweep, collect(opened.store, opened.states), opened.declarations("attention"))
    assert table.caption == "attention, corner, fill black: accuracy (%)."
    assert [heading for _, heading in table.header[2:]] == corners
    assert [entry.text for entry in table.rows[1][2:]] == ["n/a"] * 2


def test_a_slash_in_a_setting_does_not_split_a_title():
    assert SalientDrop(drop=0.5, region="foreground", saliency="a/b").title().split("/")[-1] == "saliency a:b"


def test_only_seeds_are_pooled(here):
    opened = run_here(
        seeds=[0, 1],
        train={"epochs": 1, "lr": [0.1, 0.2]},
        evaluations=[{"kind": "certify", "masks": 2, "patch": ["3px", "4px"]}],
    )
    assert [len(series.manifests) for series in collect(opened.store, opened.states)] == [2] * 4


def test_bold_marks_the_best_and_what_cannot_be_told_from_it():
    def series(hits, first_image=0):
        made = type("Known", (Series,), {"metrics": ["accuracy"]})(None, None, None)
        made.scores = pd.DataFrame(
            {"accuracy": 1.0 * (np.arange(100) < hits)}, index=range(first_image, first_image + 100)
        )
        return made

    far, best, near = series(50), series(80), series(77)
    tied, tests = compare([far, best, near], "accuracy")
    assert tied == [best, near] and [test.adjusted for test in tests] == pytest.approx([2 * 0.5**3, 3 * 2 * 0.5**30])
    assert compare([best, series(50, first_image=1)], "accuracy") == ([], [])


def printed_table(shared, paper, first_line):
    """The rows of one of a paper's tab-separated tables, from the line that starts so to the next blank one."""
    text = (shared / f"papers/{paper}-appendix.txt").read_text()
    return [line.split("\t") for line in text[text.index(f"\n{first_line}") + 1 :].split("\n\n")[0].splitlines()]


def cited(paper, table, *keys):
    return {tuple(f.where[key] for key in keys): f.percent for f in PUBLISHED[paper].figures if f.table == table}


def test_each_figure_of_table_a1_stands_where_the_paper_has_it(shared):
    _, header, *rows = printed_table(shared, "greedy-cutout", "\tMethod\t#passes\tMask set")
    datasets, printed = [name.lower().replace("-", "") for name in header[3:]], {}
    for _, method, _, *values in rows:
        strategy = re.sub(r" \$_\{(\d) .*", r"_\1x\1", method).removesuffix(" (Ours)")
        for masks, dataset, value in zip([3] * 5 + [6] * 5, datasets, values, strict=True):
            printed |= {} if value == "-" else {(strategy, masks, dataset): float(value)}
    assert cited("greedy-cutout", "Table A1", "strategy", "masks", "dataset") == printed and len(printed) == 74


def test_each_figure_of_the_occlusion_tables_stands_where_the_paper_has_it(shared):
    for table, start, models in (("Table 6", "Block 1\t", ["vit-l", "deit-b"]), ("Table 7", "1\t0.14", ["resnet50"])):
        assert cited("vit-occlusion", table, "site", "model", "drop") == {
            (int(site.split()[-1]), *column): float(value)
            for site, *values in printed_table(shared, "vit-occlusion", start)
            for column, value in zip(itertools.product(models, (0.25, 0.5, 0.75)), values, strict=True)
        }
    (_, *corners), *rows = printed_table(shared, "vit-occlusion", "Models\ttop-right")
    assert cited("vit-occlusion", "Table 8", "model", "corner") == {
        (model.lower(), corner.replace("-", "_")): float(value)
        for model, *values in rows
        for corner, value in zip(corners, values, strict=True)
    }


def test_a_published_figure_is_found_by_its_settings():
    step = EvaluationRecord(None, "certify", "", {"masks": 6, "patch_h": 39, "patch_w": 39}, None)
    assert (
        Series(None, Line("imagenet", "vit-b", "greedy", ""), step)
        .published("greedy-cutout", "certified_accuracy")
        .percent
        == 62.3
    )


@pytest.mark.parametrize(
    "other", [{}, {"fill": "drop"}, {"patches_builtin": 2}, {"train_fill": "drop"}, {"train_holes": 1}]
)
def test_a_published_figure_stands_only_beside_the_papers_method(other):
    step = EvaluationRecord(None, "certify", "", {"masks": 3, "patch_h": 39, "patch_w": 39} | other, None)
    found = Series(None, Line("imagenet", "resnetv2", "cutout", ""), step).published(
        "greedy-cutout", "certified_accuracy"
    )
    assert (found and found.percent) == (None if other else 45.1)


def test_published_figures_are_labelled(here):
    data = [{"name": "imagenet", "kind": "digits", "limit": 4}]
    run_here(
        datasets=data,
        models=[CNN | {"name": "resnet50"}],
        strategies=None,
        evaluations=["corner"],
        published="vit-occlusion",
    )
    command("report", "s.yaml")
    text = (here / "results/sweeps/s/report/tables/corner-accuracy.md").read_text()
    assert "published 5.71" in text and "2105.10497" in text and OpenedSweep.open("s", [], "results").sweep.published
