"""Runs and jobs on a real Ray cluster of three nodes."""

import re
import signal
from pathlib import Path

import psutil
import pytest

import masksweep
from orchestrator.store.steps import Store
from tests.helpers import CNN, ROOT, wait_until, write_sweep
from tests.processes import run, three_nodes
from tests.scenes import Scene

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def cluster():
    with three_nodes() as nodes:
        yield nodes


def test_a_trial_spans_two_nodes_and_outlives_them(undisturbed, cluster, tmp_path):
    def lose_the_node_of(call):
        cluster.replace_node(call.node)
        launched.until(lambda: not psutil.pid_exists(call.pid))

    scene = Scene(tmp_path)
    in_training = scene.slow_training()
    with scene.launch("--address", cluster.address, **cluster.variables) as launched:
        launched.until(in_training)
        assert len({call.node for call in scene.calls()}) == 2
        lose_the_node_of(scene.calls()[-1])
        launched.until(scene.slow_certifying(undisturbed))
        lose_the_node_of(scene.calls("view")[-1])
        scene.full_speed()
        assert "2 replicas of 1 CPU." in launched.ends_with(0)
    assert len({call.node for call in scene.calls("view")}) >= 3
    scene.check_against(undisturbed, kills_in_training=1)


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
    assert list(tmp_path.glob("results/work/*/checkpoint"))
    assert not list(tmp_path.glob("results/steps/*"))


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
from tasks.data.named_datasets import Digits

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
