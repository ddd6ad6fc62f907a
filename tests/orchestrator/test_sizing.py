import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cluster.trial_shape import Demand, Node, Shape, choose_shape, refuse_shape, replicas_at_once
from orchestrator.sweep.resources import Resources
from tasks.core.resource_limits import allotted_cpus

GPUS = [Node("head", 2, 0), Node("a", 32, 4), Node("b", 32, 4)]
LAPTOP = [Node("here", 8, 0)]


def nodes_of(count, gpus):
    return [Node(str(number), 8 * gpus, gpus) for number in range(count)]


@pytest.mark.parametrize(
    ("nodes", "cells", "batch", "wanted", "shape"),
    [
        (GPUS, 37, 64, {}, Shape(1, 8, 1)),
        (GPUS, 2, 64, {}, Shape(4, 8, 1, one_node=True)),
        (GPUS, 37, 64, {"max_concurrent": 1}, Shape(1, 8, 1)),
        (GPUS, 37, 64, {"gpus_per_replica": 0.25}, Shape(1, 2, 0.25)),
        (GPUS, 1, 64, {"replicas": 8}, Shape(8, 8, 1)),
        (nodes_of(1, 1), 1, 64, {"gpus_per_replica": 0.25}, Shape(1, 2, 0.25)),
        (nodes_of(4, 8), 1, 64, {}, Shape(4, 8, 1, one_node=True)),
        (nodes_of(4, 8), 1, 1024, {}, Shape(8, 8, 1, one_node=True)),
        (nodes_of(4, 8), 1, None, {}, Shape(32, 8, 1)),
        (nodes_of(4, 4), 3, 128, {}, Shape(4, 8, 1, one_node=True)),
        (nodes_of(2, 8), 3, 128, {}, Shape(4, 8, 1, one_node=True)),
        (LAPTOP, 9, 64, {}, Shape(1, 2, 0)),
        (LAPTOP, 9, 64, {"max_concurrent": 1}, Shape(1, 8, 0)),
        (LAPTOP, 1, 64, {}, Shape(4, 2, 0, one_node=True)),
        (LAPTOP, 1, 16, {}, Shape(1, 8, 0)),
        (LAPTOP, 1, 64, {"replicas": 1}, Shape(1, 8, 0)),
        (LAPTOP, 5, 64, {"replicas": 8}, Shape(8, 1, 0)),
    ],
)
def test_default_shapes(nodes, cells, batch, wanted, shape):
    assert choose_shape(Resources(**wanted), nodes, Demand(cells, batch)) == shape
    assert shape.fits(nodes)


@given(
    st.lists(st.tuples(st.integers(1, 64), st.integers(0, 8)), min_size=1, max_size=5),
    st.integers(1, 12),
    st.integers(1, 512),
    st.sampled_from([None, 0, 0.25]),
    st.integers(1, 4),
)
def test_a_default_team_has_whole_gpus_one_node_and_enough_images(sizes, cells, batch, gpus, at_once):
    nodes = [Node("n", *size) for size in sizes]
    free, bounded = (
        choose_shape(Resources(gpus_per_replica=gpus, max_concurrent=most), nodes, Demand(cells, batch))
        for most in (None, at_once)
    )
    assert bounded.replicas == free.replicas
    for shape in (free, bounded) if free.replicas > 1 else ():
        assert shape.one_node
        assert shape.gpus in (0, 1)
        assert batch >= 16 * shape.replicas
        assert max(map(shape.room_on, nodes)) >= shape.replicas


def test_no_more_replicas_evaluate_than_there_are_chunks():
    nodes = nodes_of(4, 8)
    assert [choose_shape(Resources(), nodes, Demand(1, chunks=chunks)).replicas for chunks in (1, 6, 99)] == [1, 6, 32]
    assert choose_shape(Resources(), LAPTOP, Demand(1, chunks=1)) == Shape(1, 8, 0)


@pytest.mark.parametrize(("cells", "most", "running"), [(1, None, 2), (9, None, 4), (9, 1, 2)])
def test_replicas_at_once(cells, most, running):
    assert replicas_at_once(Shape(2, 2, 0), Resources(max_concurrent=most), LAPTOP, cells) == running


def test_a_second_replica_on_one_gpu_is_refused_with_the_remedy():
    shape = choose_shape(Resources(replicas=2), mac := [Node("mac", 8, 1)], Demand(1, 64), single_device=True)
    assert not shape.fits(mac)
    assert "resources.gpus_per_replica=0" in str(refuse_shape(shape, mac, apple=True))
    assert "share a GPU" in str(refuse_shape(shape, mac))
    assert choose_shape(Resources(replicas=2, gpus_per_replica=0), mac, Demand(1, 64)).fits(mac)


def test_what_cannot_fit():
    assert Shape(8, 1, 0.6).fits(GPUS)
    assert not Shape(9, 1, 0.6).fits(GPUS)
    assert "gpus_per_replica" in str(refuse_shape(Shape(1, 1, 1), LAPTOP))
    assert "here (8 CPUs" in str(refuse_shape(Shape(1, 9, 0), LAPTOP))


@pytest.mark.parametrize(("affinity", "slurm"), [(1, ""), (64, "1")])
def test_an_allocation_is_respected(monkeypatch, affinity, slurm):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)), raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    assert allotted_cpus() == 1
