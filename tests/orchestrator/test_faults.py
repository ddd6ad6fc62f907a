"""Real processes are killed in the middle of their work, and the outcome is compared with an undisturbed run's."""

import contextlib
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import boto3
import mlflow
import pandas as pd
import psutil
import pytest

import masksweep
from orchestrator.results.opened import OpenedSweep
from orchestrator.results.tracking.connection import Tracking
from orchestrator.store.steps import Store
from tests.helpers import CNN, ROOT, away, command, free_port, run_here, wait_until, write_sweep
from tests.processes import launch, run, server, three_nodes, tracking_server

pytestmark = pytest.mark.heavy

MODEL = """
import os, time, ray, torch
from torch import nn

class Watched(nn.Sequential):
    def forward(self, x):
        if len(x) and ray.is_initialized():
            with open(os.path.join(os.path.dirname(__file__), "calls"), "a") as file:
                node = ray.get_runtime_context().get_node_id()
                print("step" if self.training else "view", os.getpid(), node, file=file)
            time.sleep(0.08 if self.training else 0.03)
        return super().forward(x)

def make(num_classes):
    return Watched(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Flatten(), nn.Linear(64, num_classes))
"""
STEPS = 36


class Scene:
    def __init__(self, folder, store="results"):
        self.folder, self.store = folder, str(folder / store) if "://" not in store else store
        (folder / "watched.py").write_text(MODEL)
        (folder / "calls").touch()
        write_sweep(
            folder,
            datasets=[{"name": "digits", "limit": {"train": 96, "eval": 64}}],
            models=[{"name": "m", "arch": "watched:make", "weights": "random", "image_size": 32}],
            strategies=["recall"],
            train={"epochs": 3, "batch_size": 8, "optimizer": "adamw", "lr": 0.02, "schedule": "one_cycle"},
            evaluations=[{"kind": "certify", "masks": 6, "exhaustive": True}],
            resources={"replicas": 2, "cpus_per_replica": 1, "checkpoint_seconds": 0.5},
        )

    def launch(self, *more, **variables):
        return launch("run", "s.yaml", "--store", self.store, *more, cwd=self.folder, **variables)

    def calls(self, kind="step"):
        lines = (line.split() for line in (self.folder / "calls").read_text().splitlines())
        return [(int(line[1]), line[2]) for line in lines if len(line) == 3 and line[0] == kind]

    def training(self, steps=16):
        return len(self.calls()) >= 2 * steps

    def certifying(self):
        return (
            sum(entry.base_name.isdecimal() for entry in Store(self.store).files.entries("work", recursive=True)) >= 4
        )

    def outcome(self):
        (state,) = OpenedSweep.open("s", [], self.store).states
        return state.training.weights, masksweep.rows("s", store=self.store).to_json()

    def matches(self, undisturbed, kills_in_training):
        assert self.outcome() == undisturbed.outcome()
        assert len(self.calls()) <= 2 * (STEPS + 6 * kills_in_training), "more than a checkpoint interval was redone"
        assert len(self.calls("view")) < len(undisturbed.calls("view")) * 1.35 + 24 * kills_in_training, (
            "chunks were redone"
        )


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """It runs against an MLflow server that is stopped in mid-training, which must not disturb it either."""
    scene, port = Scene(tmp_path_factory.mktemp("calm")), free_port()
    scene.server = lambda: tracking_server(scene.folder, port)
    scene.plain_uri, scene.uri = f"http://127.0.0.1:{port}", f"http://someone:hunter2@127.0.0.1:{port}"
    with scene.server() as tracking, scene.launch("--tracking-uri", scene.uri) as launched:
        launched.until(scene.training)
        scene.live = launched.until(
            lambda: [run for run in runs_at(scene.plain_uri) if "train/loss" in run.data.metrics]
        )
        for process in tracking.survivors():
            process.kill()
        scene.text = launched.ends_with(0)
    assert len(scene.calls()) == 2 * STEPS
    return scene


def runs_at(uri):
    client = mlflow.MlflowClient(uri)
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def test_mlflow_going_down_loses_nothing_and_sync_adds_no_duplicates(undisturbed):
    scene = undisturbed
    assert scene.live[0].info.status == "RUNNING" and scene.text.count("cannot be updated") == 1
    assert len(pd.read_parquet(f"{scene.store}/sweeps/s/results.parquet")) == 3
    sync = ("sync", "s", "--store", scene.store, "--tracking-uri", scene.uri)
    down = command(*sync)
    with scene.server():
        assert [command(*sync).code for _ in range(2)] == [0, 0]
        (only,) = runs_at(scene.plain_uri)
        history = mlflow.MlflowClient(scene.plain_uri).get_metric_history(only.info.run_id, "train/loss")
    assert only.info.status == "FINISHED" and "certify/5px/6x6/exhaustive/certified_accuracy" in only.data.metrics
    assert sorted(point.step for point in history) == [12, 24, 36] and down.code == 2
    assert "hunter2" not in scene.text + down.text
    assert not [path for path in scene.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.slow
def test_replicas_that_are_stopped_or_killed_are_replaced(undisturbed, tmp_path):
    scene = Scene(tmp_path)
    with scene.launch("resources.stall_seconds=15") as launched:
        for moment, kind, fate in (
            (scene.training, "step", signal.SIGSTOP),
            (scene.certifying, "view", signal.SIGKILL),
        ):
            launched.until(moment)
            os.kill(scene.calls(kind)[-1][0], fate)
        assert launched.ends_with(0).count("Resuming from the last checkpoint") == 2
    scene.matches(undisturbed, 1)


@pytest.fixture
def s3(monkeypatch):
    port = free_port()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    with server(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, port=port):
        boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket="bucket")
        yield f"s3://key:hunter2@bucket/store?scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"


def test_a_sweep_on_s3_starts_from_anothers_weights_and_shows_no_secret(s3, here, capsys):
    run_here(location=s3)
    child = {"name": "child", "models": [{"name": "m", "weights": {"sweep": "s"}}], "strategies": ["pretrained"]}
    run_here(location=s3, **child).sync(Tracking())
    weights = [masksweep.load_model(name, store=s3).model.state_dict() for name in ("s", "child")]
    assert all(weights[0][key].equal(value) for key, value in weights[1].items())
    files = Store(s3).files
    assert "mlflow.db" not in files.names("") and (files.local_folder() / "mlflow.db").exists()
    assert "hunter2" not in capsys.readouterr().out
    assert not [path for path in files.local_folder().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.slow
def test_a_killed_driver_leaves_nothing_behind_and_resumes_on_s3(undisturbed, s3, tmp_path):
    scene = Scene(tmp_path, s3)
    for moment in (scene.training, scene.certifying):
        with scene.launch() as launched:
            launched.until(moment)
            launched.process.kill()
            launched.ends_with(-signal.SIGKILL)
    with scene.launch("resources.replicas=1") as launched:
        assert "hunter2" not in launched.ends_with(0)
    scene.matches(undisturbed, 1)
    assert not Store(s3).files.names("work")


def test_signals_save_and_a_second_launcher_is_turned_away(undisturbed, tmp_path):
    scene = Scene(tmp_path)
    with scene.launch("resources.checkpoint_seconds=300") as launched:
        launched.until(lambda: scene.calls())
        launched.process.send_signal(signal.SIGINT)
        assert "To resume" in launched.ends_with(130)
    assert len(scene.calls()) < 2 * STEPS and [
        run.info.status for run in runs_at(f"sqlite:///{scene.store}/mlflow.db")
    ] == ["KILLED"]
    with scene.launch("resources.checkpoint_seconds=300", terminal=True) as launched:
        before = len(scene.calls())
        launched.until(lambda: len(scene.calls()) > before + 4)
        launched.close_terminal()
        launched.ends_with(128 + signal.SIGHUP)
    with scene.launch() as launched:
        launched.until(lambda: "to run" in launched.text)
        second = command("run", tmp_path / "s.yaml", "--store", scene.store)
        assert second.code == 2 and f"process {launched.process.pid}" in second.text
        launched.until(scene.certifying)
        assert "1 running" in command("status", "s", "--store", scene.store).text
        os.killpg(launched.process.pid, signal.SIGTERM)
        launched.ends_with(143)
    run_here(file=tmp_path / "s.yaml", location=scene.store)
    scene.matches(undisturbed, 0)


ENDS_ITS_CHILDREN = """
import multiprocessing, subprocess
if ray.is_initialized():
    child = subprocess.Popen(["sleep", "600"])
    child.terminate()
    child.wait()
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    fork.start()
    time.sleep(0.5)
    fork.terminate()
    fork.join()
"""


def test_sigterm_to_every_process_saves_and_leaves_none(tmp_path):
    """SLURM signals each process of a job. A model's code can still terminate the processes that it starts."""
    scene = Scene(tmp_path)
    (tmp_path / "watched.py").write_text(MODEL + ENDS_ITS_CHILDREN)
    with scene.launch("resources.checkpoint_seconds=300", "train.epochs=99") as launched:
        launched.until(lambda: scene.training(2))
        for process in launched.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        assert "with the work so far saved" in launched.ends_with(143)
    assert list(tmp_path.glob("results/work/*/checkpoint"))


def rows_of_a_search(scene):
    return masksweep.rows("s", store=scene.store).to_json(), masksweep.results("s", store=scene.store)["value"].tolist()


@pytest.mark.parametrize("seconds", [2, pytest.param(20, marks=pytest.mark.slow)])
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
    with scene.launch(*search) as launched:
        for moment in (lambda: len(scene.calls()) > 2, lambda: "[1/" in launched.text):
            launched.until(moment)
            with away("file"):
                steps = len(scene.calls())
                time.sleep(seconds)
                assert len(scene.calls()) > steps or steps >= STEPS, "training did not go on"
        text = launched.ends_with(0)
    assert 1 <= text.count("Waiting up to 10 min") == text.count("Warning") <= 2
    assert len(scene.calls()) == 2 * STEPS, "work was redone"
    run_here(file="s.yaml", overrides=search, location=calm.store)
    assert rows_of_a_search(scene) == rows_of_a_search(calm)


@pytest.fixture(scope="module")
def cluster():
    with three_nodes() as nodes:
        yield nodes


def test_a_trial_spans_two_nodes_and_outlives_them(undisturbed, cluster, tmp_path):
    scene = Scene(tmp_path)
    with scene.launch("--address", cluster.address, **cluster.variables) as launched:
        launched.until(scene.training)
        assert len({node for _, node in scene.calls()}) == 2
        cluster.replace_node(scene.calls()[-1][1])
        launched.until(scene.certifying)
        cluster.replace_node(scene.calls("view")[-1][1])
        assert "2 replicas of 1 CPU." in launched.ends_with(0)
    assert len({node for _, node in scene.calls("view")}) >= 3
    scene.matches(undisturbed, 1)


def test_the_documented_plug_ins_run_as_a_job(cluster, here):
    (here / "my_plugins.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.S))
    )
    write_sweep(
        plugins=["my_plugins.py"],
        datasets=["noise"],
        strategies=["worst_single"],
        evaluations=["darken", "loss"],
        resources={"replicas": 2},
    )
    assert "2 replicas" in run("run", "s.yaml", "--address", cluster.dashboard, **cluster.variables)
    results = masksweep.results("s")
    assert (results["evaluation"].tolist(), results["search_passes"].tolist()) == (["darken", "loss"], [9, 9])


@pytest.mark.slow
def test_a_detached_job_finishes(cluster, here):
    assert "Submitted job" in run("run", write_sweep(), "--address", cluster.dashboard, "--detach", **cluster.variables)
    wait_until(Path("results/sweeps/s/results.parquet").exists)


@pytest.mark.slow
def test_a_signal_stops_a_submitted_job_which_saves_first(cluster, tmp_path):
    scene = Scene(tmp_path)
    settings = ("resources.replicas=1", "resources.checkpoint_seconds=300", "train.epochs=99")
    with scene.launch(*settings, "--address", cluster.dashboard, **cluster.variables) as launched:
        launched.until(scene.calls)
        launched.process.send_signal(signal.SIGINT)
        assert "with the work so far saved" in launched.ends_with(130)
    wait_until(lambda: not Store(scene.store).files.names("claims"))
    assert list(tmp_path.glob("results/work/*/checkpoint")) and not list(tmp_path.glob("results/steps/*"))


def test_a_path_that_a_worker_cannot_see_is_refused(cluster, here):
    text = run(
        "run",
        write_sweep(),
        "--address",
        cluster.address,
        "--store",
        "/proc/self/cwd/results",
        code=2,
        **cluster.variables,
    )
    assert re.search(r"node \S+ \[\w+\] does not see the store", text)
    write_sweep(datasets=[{"name": "d", "path": "absent"}])
    assert re.search(
        r"on node .*absent does not exist",
        run("run", "s.yaml", "--address", cluster.address, code=2, **cluster.variables),
    )


AFAR = """
import masksweep, ray
from tasks.core.errors import MissingInput
from tasks.data.named import Digits

@masksweep.register
class Afar(Digits):
    kind = "afar"

    def source(self, download):
        if not ray.is_initialized() or not ray.get_runtime_context().get_actor_id():
            raise MissingInput("only workers see it.")
        return super().source(download)
"""


@pytest.mark.slow
def test_a_search_on_data_that_only_workers_see_is_planned_there_to_its_end(cluster, here):
    (here / "afar.py").write_text(AFAR)
    data = {"name": "afar", "limit": {"train": 256, "eval": 16}, "holdout": "10%"}
    train = {"epochs": 4, "batch_size": 16, "lr": [0.002, 0.004]}  # enough that a candidate gives more than one answer
    write_sweep(plugins=["afar.py"], datasets=[data], models=[CNN], train=train, tune={"scheduler": "none"})
    run("run", "s.yaml", "--address", cluster.address, **cluster.variables)
    table = masksweep.results("s").query("metric == 'certified_accuracy'")
    assert sorted(table["split"]) == ["holdout", "holdout", "test"]


@pytest.mark.slow
def test_twenty_kills_at_random_moments(undisturbed, tmp_path):
    """Every kill lands after some new work, at a random moment; a replica's and the driver's take turns."""
    scene, rng, kills = Scene(tmp_path), random.Random(0), 0
    while kills < 20:
        with scene.launch("seeds=[1,2,0]") as launched:
            for victim in ("replica", "replica", "replica", "driver"):
                before = {pid for pid, _ in scene.calls("view")}
                launched.until(lambda before=before: scene.calls("view") and scene.calls("view")[-1][0] not in before)
                time.sleep(rng.uniform(0, 1.2))
                os.kill(launched.process.pid if victim == "driver" else scene.calls("view")[-1][0], signal.SIGKILL)
                kills += 1
                time.sleep(0.3)
            launched.ends_with(-signal.SIGKILL)
    with scene.launch("seeds=[0,1,2]") as launched:
        launched.ends_with(0)
    with (calm := Scene(tmp_path, "calm")).launch("seeds=[0,1,2]") as launched:
        launched.ends_with(0)
    weights = [
        [state.training.weights for state in OpenedSweep.open("s", [], one.store).states] for one in (scene, calm)
    ]
    assert weights[0] == weights[1] and weights[0][0] == undisturbed.outcome()[0]
    pd.testing.assert_frame_equal(*(masksweep.rows("s", store=one.store) for one in (scene, calm)))
