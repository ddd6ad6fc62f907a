"""The stores of earlier releases open whole, lose no finished step, and never pass off a wrong figure.

Each release wrote its own fixture. Never regenerate one: add a fixture for each new release instead.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import masksweep
from orchestrator.report.estimates import pool_seeds
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.tracking.background import BackgroundMirror
from tests.helpers import ROOT, command, environment, run_here

FIRST_RELEASE = ROOT / "tests/fixtures/store-format-1"
SECOND_RELEASE = ROOT / "tests/fixtures/store-release-2"
SWEEPS = [(FIRST_RELEASE, "fixture"), (SECOND_RELEASE, "trained"), (SECOND_RELEASE, "tuned")]
each_sweep = pytest.mark.parametrize(("fixture", "name"), SWEEPS, ids=[name for _, name in SWEEPS])
pytestmark = pytest.mark.filterwarnings("ignore:.*an earlier release")


@pytest.fixture
def no_mlflow(monkeypatch):
    """Keep `report` from sending the sweep to MLflow."""
    monkeypatch.setattr(BackgroundMirror, "finish", lambda *args: None)


def saved_results(name):
    return pd.read_parquet(f"results/sweeps/{name}/results.parquet")


def step_files():
    return {path: path.read_bytes() for path in Path("results/steps").glob("*/*")}


@each_sweep
def test_an_older_sweep_opens_whole(here, fixture, name):
    shutil.copytree(fixture, "results")
    opened = OpenedSweep.open(name, [], "results")
    assert all(state.is_over for state in opened.states)
    assert not opened.store.verify(opened.sweep.step_ids)
    saved = saved_results(name).drop(columns="note")  # notes have been added since
    pd.testing.assert_frame_equal(masksweep.results(name)[saved.columns], saved)
    rows = masksweep.rows(name, "certify")
    assert len(rows) == saved.query("evaluation == 'certify' and metric == 'certified_accuracy'")["n"].sum()
    assert rows["class_name"].tolist() == [str(label) for label in rows["label"]]
    assert "could be wrong" in command("status", name).text
    defences = [step.defence for cell in opened.sweep.cells for step in cell.evaluations if step.defence]
    assert defences
    assert all(defence.promise.startswith("certified against a") for defence in defences)
    before = step_files()
    assert command("prune", "--yes").code == 0
    assert step_files() == before


@pytest.mark.parametrize(
    ("fixture", "name", "cell", "size"), [(FIRST_RELEASE, "fixture", "greedy", 32), (SECOND_RELEASE, "tuned", "", 8)]
)
def test_an_older_sweep_gives_a_report_a_mirror_and_a_model(here, no_mlflow, fixture, name, cell, size):
    shutil.copytree(fixture, "results")
    assert command("report", name).code == 0
    assert command("sync", name).code == 0
    saved = masksweep.load_model(name, cell)
    assert saved.defended(torch.zeros(1, 3, size, size)).shape == (1,)
    assert saved.config["defence"]["masks"] == 3
    assert "An earlier release measured it" in " ".join(saved.config["certificate"])


@each_sweep
def test_running_an_older_sweep_again_redoes_nothing_and_ends_the_warnings(here, fixture, name):
    shutil.copytree(fixture, "results")
    before = step_files()
    numbers = saved_results(name)[["step_id", "metric", "value"]]
    run_here(file=f"results/{name}.yaml", overrides=["resources.gpus_per_replica=0"])
    assert step_files() == before
    results = masksweep.results(name)
    pd.testing.assert_frame_equal(results[numbers.columns], numbers)
    assert "earlier release" not in command("status", name).text + " ".join(results["note"].dropna())


def test_an_older_winner_is_shown_with_a_warning(here):
    shutil.copytree(SECOND_RELEASE, "results")
    opened = OpenedSweep.named(Store("results"), "tuned")
    (study,) = opened.sweep.studies.values()
    assert study.rungs
    assert any(state.status == "stopped" for state in opened.states)
    notes = masksweep.results("tuned").query("evaluation == 'certify'")["note"]
    assert notes.str.contains("an earlier release chose the winner").all()


def test_a_plug_ins_column_gives_way_to_the_built_in_one_and_both_keep_their_values(here, no_mlflow):
    shutil.copytree(SECOND_RELEASE, "results")
    saved = saved_results("clashing").drop(columns="note")
    renames = {name: f"{name}_plugin" for name in ("shape", "train_holes", "split", "selected")}
    renames |= {f"{name}_builtin": name for name in ("shape", "train_holes", "selected")} | {"data_split": "split"}
    expected = saved.rename(columns=renames, errors="raise")
    pd.testing.assert_frame_equal(masksweep.results("clashing")[expected.columns], expected)

    theirs = masksweep.rows("clashing", "smooth").iloc[0]
    assert theirs[["split", "split_plugin", "shape_plugin", "class_name"]].tolist() == ["test", "theirs", 1, "theirs"]
    assert command("report", "clashing").code == 0
    assert "against their shape" in Path("results/sweeps/clashing/report/index.html").read_text()


@pytest.mark.parametrize(("holes", "published"), [(1, None), (2, 45.1)])
def test_a_renamed_column_still_decides_whether_a_published_figure_applies(here, holes, published):
    shutil.copytree(SECOND_RELEASE, "results")
    path = Path("results/sweeps/clashing/sweep.json")
    sweep = json.loads(path.read_text())
    assert sweep["cells"][0]["train"]["holes_builtin"] == 1
    sweep["cells"][0]["train"]["holes_builtin"] = holes
    path.write_text(json.dumps(sweep))
    opened = OpenedSweep.named(Store("results"), "clashing")
    figure = pool_seeds(opened.store, opened.sweep, opened.states)[0].published("certified_accuracy")
    assert (figure and figure.percent) == published


def test_a_plug_in_with_the_name_of_a_built_in_defence_is_no_certificate(here):
    shutil.copytree(SECOND_RELEASE, "results")
    (cell,) = json.loads(Path("results/sweeps/clashing/sweep.json").read_text())["cells"]
    assert all(step["defence"] for step in cell["evaluations"])
    (cell,) = SweepMap.load(Store("results"), "clashing").cells
    assert [step.kind for step in cell.evaluations if step.defence] == ["certify"]
    assert masksweep.load_model("clashing").config["defence"] == {"patch": "39px", "masks": 3, "fill": "mean"}


def test_an_unused_step_of_the_first_release_is_described_without_its_label(here):
    shutil.copytree(FIRST_RELEASE, "results")
    path = Path("results/sweeps/fixture/sweep.json")
    sweep = json.loads(path.read_text())
    path.write_text(json.dumps(sweep | {"cells": sweep["cells"][:1]}))
    assert "vit_tiny_patch16_224 greedy seed=0" in command("prune").text


def test_a_map_without_declarations_loads_without_pytorch():
    """A launcher reads the previous map before it replaces it, and never imports PyTorch."""
    script = (
        "import sys; from orchestrator.store import steps, sweep_map\n"
        "sweep = sweep_map.SweepMap.load(steps.Store(sys.argv[1]), 'fixture')\n"
        "assert list(sweep.declarations) == ['certify', 'patch_drop']\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, FIRST_RELEASE], env=environment(), check=True)


@pytest.mark.parametrize("content", ["[]", "{}", '{"name": "s", "cells": [1]}', '{"name": "s", "cel'])
def test_a_malformed_map_is_called_damaged(here, content):
    store = Store("results")
    store.files.write("sweeps/s/sweep.json", content.encode())
    with pytest.raises(masksweep.InputError, match="is damaged. Run the sweep again"):
        SweepMap.load(store, "s")


def test_a_newer_format_is_refused(here):
    Store("results").files.write("masksweep-store.json", b'{"format": 99}')
    assert "Upgrade" in command("status", "quickstart").text
