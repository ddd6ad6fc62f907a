"""An MLflow server that falters, and a database that another version of MLflow wrote."""

import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import sqlalchemy
from alembic import command as alembic
from mlflow.store.db import utils as mlflow_db

from orchestrator.tracking import connection, database, relocation
from orchestrator.tracking.background import BackgroundMirror
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tests.helpers import command, free_port, run_here
from tests.processes import tracking_server
from tests.proxy import proxy_to
from tests.scenes import Scene

SCHEMA_OF_MLFLOW_3_8 = "1bd49d398cd23"


@pytest.fixture(scope="module")
def server_port(tmp_path_factory):
    """The port of an MLflow server. Tests put a proxy in front of it to make it misbehave."""
    with tracking_server(tmp_path_factory.mktemp("mlflow-server"), port := free_port()):
        yield port


def models_at(uri, name):
    """Return the status of each logged model of an experiment."""
    client = mlflow.MlflowClient(uri)
    found = client.search_logged_models([client.get_experiment_by_name(name).experiment_id])
    return [str(model.status) for model in found]


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["sync", "the last mirror"])
def test_one_refusal_leaves_nothing_out(here, server_port, how):
    opened = run_here(name=(name := how.split()[0]), seeds=[0, 1])
    with proxy_to(server_port) as proxy:
        refusals, uri = iter([503]), f"http://{proxy.address}"
        proxy.meddle = lambda method, path: next(refusals, None) if "log-batch" in path else None
        if how == "sync":
            assert command("sync", name, "--tracking-uri", uri).code == 0
        else:
            BackgroundMirror(opened.store, opened.sweep, Tracking(uri), None).finish(opened.states)
        assert models_at(uri, name) == ["READY", "READY"]


@pytest.mark.heavy
def test_an_upload_may_take_longer_than_a_request(here, server_port, monkeypatch):
    monkeypatch.setenv(connection.TIMEOUT_VARIABLE, "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    run_here(name="slow")
    with proxy_to(server_port) as proxy:
        proxy.meddle = lambda method, path: time.sleep(2.5) if path.endswith(".safetensors") else None
        assert command("sync", "slow", "--tracking-uri", f"http://{proxy.address}").code == 0
        assert models_at(f"http://{proxy.address}", "slow") == ["READY"]


def runs_at(uri, name):
    client = mlflow.MlflowClient(uri)
    experiment = client.get_experiment_by_name(name)
    return client.search_runs([experiment.experiment_id]) if experiment else []


@pytest.mark.heavy
def test_mlflow_going_down_loses_nothing_and_sync_adds_no_duplicates(undisturbed, server_port, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    scene, port, direct_uri = Scene(tmp_path), free_port(), f"http://127.0.0.1:{server_port}"
    uri = f"http://someone:hunter2@127.0.0.1:{port}"
    scene.slow_training(at_step=14)
    with scene.launch("--tracking-uri", uri) as launched:
        with proxy_to(server_port, own_port=port):
            (live,) = launched.until(lambda: [r for r in runs_at(direct_uri, "s") if "train/loss" in r.data.metrics])
        scene.full_speed()
        text = launched.ends_with(0)
    assert live.info.status == "RUNNING"
    assert text.count("cannot be updated") == 1
    assert len(pd.read_parquet(f"{scene.store}/sweeps/s/results.parquet")) == 3
    scene.check_against(undisturbed, kills_in_training=0)

    sync = ("sync", "s", "--store", scene.store, "--tracking-uri", uri)
    down = command(*sync)
    assert down.code == 2
    with proxy_to(server_port, own_port=port):
        assert [command(*sync).code for _ in range(2)] == [0, 0]
    (only,) = runs_at(direct_uri, "s")
    assert only.info.status == "FINISHED"
    assert "certify/5px/6x6/exhaustive/certified_accuracy" in only.data.metrics
    history = mlflow.MlflowClient(direct_uri).get_metric_history(only.info.run_id, "train/loss")
    assert sorted(point.step for point in history) == [12, 24, 36]
    assert "hunter2" not in text + down.text
    files = [*scene.folder.rglob("*"), *tmp_path.parent.glob("mlflow-server*/**/*")]
    assert not [path for path in files if path.is_file() and b"hunter2" in path.read_bytes()]


def upgrade(path, schema):
    """Create or migrate an MLflow database, as far as one revision of its schema."""
    engine = sqlalchemy.create_engine(uri := f"sqlite:///{path}")
    if not Path(path).exists():
        mlflow_db.InitialBase.metadata.create_all(engine)
    with engine.begin() as opened:
        config = mlflow_db._get_alembic_config(uri)
        config.attributes["connection"] = opened
        alembic.upgrade(config, schema)
    engine.dispose()


def sql(path, statement):
    with closing(sqlite3.connect(path)) as opened, opened:
        return opened.execute(statement).fetchall()


@pytest.fixture(scope="module")
def old_database(tmp_path_factory):
    """The path of a database in MLflow 3.8's schema, with one registered model."""
    upgrade(path := tmp_path_factory.mktemp("old") / "mlflow.db", SCHEMA_OF_MLFLOW_3_8)
    sql(path, "INSERT INTO registered_models (name, creation_time, last_updated_time) VALUES ('kept', 1, 1)")
    sql(
        path,
        "INSERT INTO model_versions (name, version, current_stage, source, storage_location, status) "
        "VALUES ('kept', 1, 'None', 'file:///0/mlartifacts/m', 'file:///0/mlartifacts/m', 'READY')",
    )
    return path


@pytest.mark.heavy
def test_an_old_database_is_backed_up_and_migrated(here, old_database, warm_subprocesses):
    run_here()
    shutil.copy(old_database, "results/mlflow.db")
    assert command("sync", "s").code == 0
    uri = f"sqlite:///{here}/results/mlflow.db"
    assert mlflow.MlflowClient(uri, uri).get_model_version("kept", "1").source == "file:///0/mlartifacts/m"
    assert models_at(uri, "s") == ["READY"]
    (backup,) = Path("results").glob("mlflow.db.*")
    assert sql(backup, "SELECT version_num, name FROM alembic_version, registered_models") == [
        (SCHEMA_OF_MLFLOW_3_8, "kept")
    ]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE alembic_version SET version_num = 'future'", "written by a newer MLflow"),
        pytest.param(
            "UPDATE alembic_version SET version_num = '451aebb31d03'", "could not migrate", marks=pytest.mark.heavy
        ),
    ],
)
def test_a_database_that_cannot_be_migrated_is_left_as_it_is(here, old_database, warm_subprocesses, statement, message):
    run_here()
    sql(shutil.copy(old_database, "results/mlflow.db"), statement)
    before, done = Path("results/mlflow.db").read_bytes(), command("sync", "s")
    assert done.code == 2
    assert message in done.text
    assert "delete" not in done.text
    assert Path("results/mlflow.db").read_bytes() == before


def test_locations_are_replaced_in_every_schema_that_is_allowed(here, old_database):
    schemas = database.known_schemas()
    assert relocation.NEWEST_TESTED_SCHEMA not in schemas[1:]
    path = Path(shutil.copy(old_database, "mlflow.db"))
    for number, schema in enumerate(schemas[schemas.index(SCHEMA_OF_MLFLOW_3_8) :: -1]):
        upgrade(path, schema)
        relocation.replace_location(path, f"file:///{number}/mlartifacts", moved := f"file:///{number + 1}/mlartifacts")
        assert sql(path, "SELECT source, storage_location FROM model_versions") == [(f"{moved}/m", f"{moved}/m")]


def test_no_sql_is_run_on_a_schema_that_was_not_tested(here, monkeypatch):
    sync_sweep(run_here(), Tracking())
    os.rename("results", "moved")
    monkeypatch.setattr(relocation, "NEWEST_TESTED_SCHEMA", database.known_schemas()[1])
    done = command("sync", "s", "--store", "moved")
    assert done.code == 2
    assert "move the store back" in done.text
    assert sql("moved/mlflow.db", "SELECT artifact_location FROM experiments WHERE name = 's'") == [
        ((here / "results/mlartifacts").as_uri(),)
    ]
