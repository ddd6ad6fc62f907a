"""Sizing a run for a cluster that can grow, under KubeRay or `ray up`."""

import tomllib

import pytest
from packaging.requirements import Requirement
from ray.autoscaler._private.kuberay import node_provider
from ruamel.yaml import YAML

from orchestrator.cluster.autoscaler import growth_of, possible_growth, shape_on_cluster
from orchestrator.cluster.trial_shape import Demand, Node, Shape
from orchestrator.sweep.resources import Resources
from tasks.core.errors import InputError
from tests.helpers import ROOT

HEAD = [Node("head", 1, 0)]


def documented_job():
    """Return the RayJob manifest in the docs."""
    return YAML(typ="safe").load((ROOT / "docs/clusters.md").read_text().split("```yaml\n")[-1].split("```")[0])


def test_the_kuberay_manifest_names_a_ray_version_that_we_support():
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (ray,) = [requirement for requirement in requirements if requirement.name == "ray"]
    assert documented_job()["spec"]["rayClusterSpec"]["rayVersion"] in ray.specifier


@pytest.fixture
def kubernetes(monkeypatch):
    """The resources of a mock Kubernetes API: the documented cluster, scaled to zero. Ray's own code reads them."""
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
