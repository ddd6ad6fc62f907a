"""Finished steps and their MLflow runs survive other runs, frozen processes, and a store that moves."""

import json
import os
import shutil
import time
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow
import pytest

import masksweep
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store import claims
from orchestrator.store.claims import Claim
from orchestrator.store.files import Files
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import Mirror, sync_sweep
from tests.helpers import (
    command,
    free_port,
    listening,
    open_cell,
    plan_of,
    run_here,
    wait_until,
)
from tests.processes import MASKSWEEP, Launched, run


def test_a_lapsed_claim_stays_lapsed(here, monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.5)
    (frozen := Claim(files := Files("results"), ["step"])).try_acquire()
    path, long_ago = here / "results" / frozen.name, time.time() - 120
    path.write_text(json.dumps(json.loads(path.read_text()) | {"machine": "far-away"}))
    os.utime(path, (long_ago, long_ago))
    assert (other := Claim(files, ["step"])).try_acquire()
    other.release()
    wait_until(lambda: frozen.lapsed, 5)
    assert not files.names("claims")


def test_a_finished_step_is_never_replaced(here):
    opened = run_here()
    before = {path: path.read_bytes() for path in here.glob("results/steps/*/*")}
    training, evaluation = opened.states[0].manifests.values()
    assert opened.store.commit(training.identity, {"model.safetensors": b"late"}, {}, {}) == training
    for weights in (training.weights, "those of the frozen process"):
        assert opened.store.commit(evaluation.identity, {"rows.parquet": b"late"}, {}, {}, weights) == evaluation
    assert before == {path: path.read_bytes() for path in here.glob("results/steps/*/*")}


def retrain(opened):
    """Replace the first cell's training with one that has other weights."""
    old = opened.states[0].training
    files = {name: opened.store.read(old, name) for name in old.files} | {"model.safetensors": b"other"}
    opened.store.forget(old.id)
    opened.store.commit(old.identity, files, old.result, old.provenance)


def test_rows_are_never_filed_under_weights_that_came_later(here):
    opened = run_here()
    replica = open_cell(plan_of())
    replica.evaluations.loaded()
    retrain(opened)
    with pytest.raises(masksweep.InputError, match="trained this cell again"):
        replica.evaluations.finish(replica.cell.missing_steps())


def test_a_holder_that_has_stopped_renewing_shows_as_stalled(here):
    opened = run_here()
    opened.store.forget(step := opened.states[0].record.training)
    (claim := Claim(opened.store.files, [step])).try_acquire()
    assert "1 running" in command("status", "s").text
    os.utime(here / "results" / claim.name, (0, 0))
    text = command("status", "s").text
    claim.release()
    assert "1 stalled" in text
    assert "is stopped or frozen" in text


def only_run(store, experiment="s"):
    """Return an MLflow client for the store, and the experiment's one run with seed 0."""
    client = mlflow.MlflowClient(f"sqlite:///{store}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id], "params.seed = '0'")
    return client, run


@pytest.mark.heavy
def test_mlflow_follows_a_store_that_has_moved(here):
    sync_sweep(run_here(), Tracking())
    os.rename("results", moved := here / "moved away")
    run("report", "s", "--store", moved)  # MLflow remembers a run's folder for as long as a process lives
    assert not (here / "results").exists()
    _, cell = only_run(moved)
    assert cell.info.artifact_uri.startswith(moved.as_uri())
    assert os.path.exists(cell.data.tags["weights"])
    assert sorted(os.listdir(url2pathname(urlsplit(cell.info.artifact_uri).path))) == ["pictures"]
    assert len(list(moved.glob("**/artifacts/report.html"))) == 1


def test_restoring_a_deleted_experiment_revives_no_earlier_training(here):
    sync_sweep(opened := run_here(), Tracking())
    retrain(opened)
    experiment = sync_sweep(OpenedSweep.named(opened.store, "s"), Tracking()).experiment
    client, fresh = only_run(opened.store)
    client.delete_experiment(experiment)
    assert command("sync", "s").code == 0
    assert only_run(opened.store)[1].info.run_id == fresh.info.run_id


def test_the_experiment_can_be_named_and_shared(here, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Shared/masks")
    for name in ("a", "b", "a"):
        sync_sweep(opened := run_here(name=name), Tracking())
    mirror = Mirror(opened.store, opened.sweep, Tracking())
    assert mirror.client.get_experiment(mirror.experiment).name == "/Shared/masks"
    assert sorted(run.data.tags["masksweep.sweep"] for run in mirror.client.search_runs([mirror.experiment])) == [
        "a",
        "b",
    ]


@pytest.mark.skipif(os.geteuid() == 0 and not shutil.which("setpriv"), reason="root may write anywhere")
@pytest.mark.heavy
def test_a_read_only_store_gives_a_report_and_a_ui(here):
    sync_sweep(run_here(), Tracking())
    for path in (here / "results", *here.glob("results/**/*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    reader = ["setpriv", "--bounding-set=-dac_override", MASKSWEEP] if os.geteuid() == 0 else [MASKSWEEP]
    with Launched(*reader, "report", "s.yaml", "-o", "paper") as launched:
        assert "Warning" not in launched.ends_with(0)
        assert (here / "paper/index.html").exists()
    with Launched(*reader, "ui", "s.yaml", "--port", port := free_port()) as launched:
        launched.until(lambda: listening(port))
        client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
        assert len(client.search_runs([client.get_experiment_by_name("s").experiment_id])) == 1
