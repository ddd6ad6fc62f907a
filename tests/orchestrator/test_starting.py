"""Clusters that grow, and surroundings that once kept a run from starting."""

import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from ray.autoscaler._private.kuberay import node_provider
from ruamel.yaml import YAML

from orchestrator.cluster.autoscaling import growth_of, possible_growth, shape_on_cluster
from orchestrator.cluster.sizing import Demand, Node, Shape
from orchestrator.sweep.resources import Resources
from tasks.core import allotment
from tasks.core.errors import InputError
from tests.helpers import ROOT, command, free_port, write_folders, write_sweep
from tests.processes import Launched, run

HEAD = [Node("head", 1, 0)]


def documented_job():
    return YAML(typ="safe").load((ROOT / "docs/clusters.md").read_text().split("```yaml\n")[-1].split("```")[0])


def test_the_kuberay_manifest_names_its_ray_version():
    assert documented_job()["spec"]["rayClusterSpec"]["rayVersion"].startswith("2.")


@pytest.fixture
def kubernetes(monkeypatch):
    """Only the API server's answer is made up: the documented cluster, scaled to zero. Ray's own code reads it."""
    spec = documented_job()["spec"]["rayClusterSpec"] | {"enableInTreeAutoscaling": True}
    spec["workerGroupSpecs"][0] |= {"replicas": 0, "minReplicas": 0}
    resources = {"lab/rayclusters/masks": {"metadata": {"name": "masks", "namespace": "lab"}, "spec": spec}}

    class Client:
        def __init__(self, namespace):
            self.get = lambda path: resources[f"{namespace}/{path}"]

    monkeypatch.setattr(node_provider, "KubernetesHttpApiClient", Client)
    monkeypatch.setenv("RAY_CLUSTER_NAME", "masks")
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "lab")
    return resources


def test_kuberay_gpu_workers_that_are_scaled_to_zero_are_waited_for(kubernetes):
    assert shape_on_cluster(Resources(), HEAD, possible_growth(), Demand(9, 64)) == Shape(1, 8, 1)
    with pytest.raises(InputError, match="has room for 4"):
        shape_on_cluster(Resources(replicas=5), HEAD, possible_growth(), Demand(9, 64))


def test_a_kuberay_cluster_that_cannot_be_read_never_means_a_silent_cpu(kubernetes):
    kubernetes.clear()
    with pytest.raises(InputError, match="whether it can start any is unknown"):
        shape_on_cluster(Resources(), HEAD, possible_growth(), Demand(9, 64))
    assert shape_on_cluster(Resources(gpus_per_replica=0), HEAD, possible_growth(), Demand(9, 64)) == Shape(1, 1, 0)


def test_the_global_cap_of_ray_up_binds_all_node_types_together():
    kinds = {"head": {"resources": {"CPU": 1}, "max_workers": 0}}
    kinds |= {f"gpu{n}": {"resources": {"CPU": 8 * n, "GPU": n}, "max_workers": 2} for n in (1, 2)}
    growth = growth_of({"max_workers": 2, "head_node_type": "head", "available_node_types": kinds})
    assert shape_on_cluster(Resources(), HEAD, growth, Demand(1)) == Shape(4, 8, 1)
    with pytest.raises(InputError, match="has room for 4"):
        shape_on_cluster(Resources(replicas=5), HEAD, growth, Demand(1))


@pytest.mark.parametrize(
    ("own", "files", "cpus"),
    [
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu:/job", {"cpu/job/cpu.cfs_quota_us": 250000, "cpu/job/cpu.cfs_period_us": 100000}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, 3),
    ],
)
def test_control_group_quotas(here, monkeypatch, own, files, cpus):
    for name, text in (files | {"own": own}).items():
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(f"{text}\n")
    monkeypatch.setattr(allotment, "CGROUPS", here)
    monkeypatch.setattr(allotment, "OWN_CGROUPS", here / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert allotment.allotted_cpus() == cpus


@pytest.mark.heavy
def test_the_address_that_is_given_wins_over_the_environment(here, monkeypatch):
    given, other = (f"127.0.0.1:{free_port()}" for _ in range(2))
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://{other}")
    text = run("run", write_sweep(), "--address", f"http://{given}", code=2, RAY_AUTH_MODE="disabled")
    assert text.count(given) == 2 and other not in text


@pytest.mark.heavy
def test_an_ascii_locale_takes_accented_names(here):
    write_folders("données", classes=("chèvre", "thé"))
    write_sweep(file="été.yaml", datasets=[{"name": "données", "path": "données"}])
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "ascii"}
    assert "donn\\xe9es tiny rand" in run("plan", "été.yaml", **ascii_only) and command("plan", "été.yaml").code == 0


def test_no_typer_is_allowed_that_crashes_with_current_click():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert not list(next(need for need in needs if need.name == "typer").specifier.filter(["0.15.0", "0.15.3"]))


_BUSY_WHILE_RAY_ENDS = """
import gc, threading, time
from orchestrator.cluster.session import ray_session

def allocate():  # as MLflow's thread does. It begins once Ray has begun to end
    while ray._private.worker.global_worker.connected:
        time.sleep(0.001)
    gc.set_threshold(1, 1, 1)
    while True:
        kept = [[] for _ in range(1000)]
        time.sleep(0.001)

with ray_session(None):
    import ray
    gc.freeze()
    gc.set_threshold(10**9)
    for _ in range(100):
        cycle = [ray.put(1)]
        cycle.append(cycle)
    del cycle
    threading.Thread(target=allocate, daemon=True).start()
print("survived")
"""


@pytest.mark.heavy
def test_a_collection_on_another_thread_does_not_kill_the_launcher_as_ray_ends():
    with Launched(sys.executable, "-c", _BUSY_WHILE_RAY_ENDS) as launched:
        assert "survived" in launched.ends_with(0)
