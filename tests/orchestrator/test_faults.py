"""Real processes are killed, frozen or cut off in mid-run, and the outcome is compared with an undisturbed run's."""

import os
import random
import signal
import time
import uuid

import boto3
import pandas as pd
import pytest

import masksweep
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store.steps import Store
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tests.fork_server import warm_python
from tests.helpers import away, free_port, run_here
from tests.processes import server
from tests.scenes import STEPS, Scene

pytestmark = pytest.mark.heavy


def test_replicas_that_are_frozen_or_killed_are_replaced(undisturbed, tmp_path):
    scene = Scene(tmp_path)
    in_training = scene.slow_training()
    with scene.launch("resources.stall_seconds=4") as launched:
        launched.until(in_training)
        os.kill(scene.calls()[-1].pid, signal.SIGSTOP)
        launched.until(scene.slow_certifying(undisturbed))
        os.kill(scene.calls("view")[-1].pid, signal.SIGKILL)
        scene.full_speed()
        assert launched.ends_with(0).count("Resuming from the last checkpoint") == 2
    scene.check_against(undisturbed, kills_in_training=1)


@pytest.fixture(scope="module")
def s3_port():
    """The port of a mock S3 server."""
    port = free_port()
    with server(warm_python(), "-m", "moto.server", "-H", "127.0.0.1", "-p", port, port=port):
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """The location of an empty store on the mock S3 server, with the password hunter2 in it."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    bucket, address = uuid.uuid4().hex, f"127.0.0.1:{s3_port}"
    boto3.client("s3", endpoint_url=f"http://{address}").create_bucket(Bucket=bucket)
    return f"s3://key:hunter2@{bucket}/store?scheme=http&endpoint_override={address}&region=us-east-1"


def test_a_sweep_on_s3_starts_from_anothers_weights_and_shows_no_secret(s3, here, capsys):
    run_here(location=s3)
    child = {"name": "child", "models": [{"name": "m", "weights": {"sweep": "s"}}], "strategies": ["pretrained"]}
    sync_sweep(run_here(location=s3, **child), Tracking())
    weights = [masksweep.load_model(name, store=s3).model.state_dict() for name in ("s", "child")]
    assert all(weights[0][key].equal(value) for key, value in weights[1].items())
    files = Store(s3).files
    assert "mlflow.db" not in files.names("")
    assert (files.local_folder() / "mlflow.db").exists()
    assert "hunter2" not in capsys.readouterr().out
    assert not [path for path in files.local_folder().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_killed_launcher_leaves_nothing_behind_and_resumes_on_s3(undisturbed, s3, tmp_path):
    scene = Scene(tmp_path, s3)
    for slow_down in (scene.slow_training, lambda: scene.slow_certifying(undisturbed)):
        is_time = slow_down()
        with scene.launch() as launched:
            launched.until(is_time)
            launched.process.kill()
            launched.ends_with(-signal.SIGKILL)
    scene.full_speed()
    with scene.launch("resources.replicas=1") as launched:
        assert "hunter2" not in launched.ends_with(0)
    scene.check_against(undisturbed, kills_in_training=1)
    assert not Store(s3).files.names("work")


def rows_of_a_search(scene):
    return masksweep.rows("s", store=scene.store).to_json(), masksweep.results("s", store=scene.store)["value"].tolist()


@pytest.mark.parametrize("seconds", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_a_search_outlasts_a_store_that_is_away_twice(here, seconds):
    scene, calm = Scene(here), Scene(here, "calm")
    search = [
        "datasets=[{name: digits, limit: {train: 96, eval: 8}, holdout: 10%}]",
        "strategies=[rand]",
        "train.lr=[0.02, 0.01]",
        "evaluations=[{kind: certify, masks: 2}]",
        "tune={scheduler: none}",
        "resources={gpus_per_replica: 0, replicas: 1, max_concurrent: 1, checkpoint_seconds: 0.2}",
    ]
    in_first_training = scene.slow_training(at_step=3, replicas=1)
    with scene.launch(*search) as launched:
        launched.until(in_first_training)
        with away("file"):
            steps = len(scene.calls())
            time.sleep(seconds)
            launched.until(lambda: "Waiting up to" in launched.text)
            assert len(scene.calls()) > steps, "training did not go on"
        scene.slow_training(at_step=STEPS + 3, replicas=1)
        launched.until(lambda: "[1/" in launched.text)
        with away("file"):
            time.sleep(seconds)
        scene.full_speed()
        text = launched.ends_with(0)
    assert 1 <= text.count("Waiting up to 10 min") == text.count("Warning") <= 2
    assert len(scene.calls()) == 2 * STEPS, "work was redone"
    run_here(file="s.yaml", overrides=search, location=calm.store)
    assert rows_of_a_search(scene) == rows_of_a_search(calm)


@pytest.mark.slow
def test_twenty_kills_at_random_moments(undisturbed, tmp_path):
    """Every kill lands after some new work, at a random moment; a replica's and the driver's take turns."""
    scene, rng, kills = Scene(tmp_path), random.Random(0), 0
    scene.slow_every_call()
    while kills < 20:
        with scene.launch("seeds=[1,2,0]") as launched:
            for victim in ("replica", "replica", "replica", "driver"):
                before = {pid for pid, _ in scene.calls("view")}
                launched.until(lambda before=before: scene.calls("view") and scene.calls("view")[-1].pid not in before)
                time.sleep(rng.uniform(0, 1.2))
                os.kill(launched.process.pid if victim == "driver" else scene.calls("view")[-1].pid, signal.SIGKILL)
                kills += 1
                time.sleep(0.3)
            launched.ends_with(-signal.SIGKILL)
    scene.full_speed()
    with scene.launch("seeds=[0,1,2]") as launched:
        launched.ends_with(0)
    with (calm := Scene(tmp_path, "calm")).launch("seeds=[0,1,2]") as launched:
        launched.ends_with(0)
    weights = [
        [state.training.weights for state in OpenedSweep.open("s", [], run.store).states] for run in (scene, calm)
    ]
    assert weights[0] == weights[1]
    assert weights[0][0] == undisturbed.outcome()[0]
    pd.testing.assert_frame_equal(*(masksweep.rows("s", store=run.store) for run in (scene, calm)))
