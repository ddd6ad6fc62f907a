"""`masksweep doctor`, with a private Ray and on a cluster."""

import re
import shutil

import pytest
import torch

from tests.processes import run, three_nodes

pytestmark = pytest.mark.heavy

NODE_CHECKS = {"device", "micro-batches", "torch.compile, float32", "decoding", "store"} | {
    f"{job}, {precision}"
    for job in ("training", "search", "certificate", "tokens and windows")
    for precision in ("float32", "mixed")
}


def checks(text, status):
    """Return the names of the checks that doctor's output lists with this status."""
    return re.findall(rf"^  {status} +([^:]+):", text, re.M)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_this_machine_passes_and_nothing_is_left_behind(here):
    text = run("doctor", RAY_OVERRIDE_RESOURCES='{"GPU": 0}')
    assert set(checks(text, "ok")) == NODE_CHECKS | {"collective"}
    assert not checks(text, "FAILED")
    assert "reused activations" in text
    assert "torch.compile)" in text
    assert not list(here.iterdir())


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="a Mac's GPU cannot be hidden")
def test_a_gpu_that_torch_cannot_use_and_a_store_that_cannot_be_written_fail(here):
    (here / "file").touch()
    text = run("doctor", "--store", "file/results", code=1, CUDA_VISIBLE_DEVICES="99")
    assert checks(text, "FAILED") == ["store", "device"]
    assert re.search("cannot use the GPU.*(NVIDIA|CUDA)", text)


@pytest.mark.slow
def test_every_node_of_a_cluster_passes_and_no_compiler_is_only_a_warning(here):
    with three_nodes(cold=True, CXX="no-such-compiler") as cluster:
        text = run("doctor", "--address", cluster.dashboard, **cluster.variables)
    assert checks(text, "warning") == ["torch.compile, float32"] * 2
    assert "Install g++" in text
    assert sorted(checks(text, "ok")) == sorted([*(NODE_CHECKS - {"torch.compile, float32"})] * 2 + ["collective"])
    assert "2 replicas on 2 nodes" in text


@pytest.mark.slow
def test_a_broken_network_and_a_store_that_nodes_do_not_share_are_named(here):
    with three_nodes(cold=True, CXX="no-such-compiler", GLOO_SOCKET_IFNAME="nowhere0") as cluster:
        options = ("--address", cluster.address, "--store", "/proc/self/cwd/results")
        text = run("doctor", *options, code=1, **cluster.variables)
    assert checks(text, "FAILED") == ["store", "store", "collective"]
    assert "does not see the store" in text
    assert re.search("collective: .*nowhere0", text)
