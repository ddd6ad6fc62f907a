import os

import pytest

from orchestrator.cluster.session import allotted_cpus
from orchestrator.cluster.sizing import Node, Shape, choose_shape, refuse_shape
from orchestrator.sweep.resources import Resources

GPUS = [Node("head", 2, 0), Node("a", 32, 4), Node("b", 32, 4)]
LAPTOP = [Node("here", 8, 0)]


@pytest.mark.parametrize(
    ("nodes", "cells", "wanted", "shape"),
    [
        (GPUS, 37, {}, Shape(1, 8, 1)),
        (GPUS, 2, {}, Shape(4, 8, 1)),
        (GPUS, 37, {"max_concurrent": 1}, Shape(8, 8, 1)),
        (GPUS, 37, {"gpus_per_replica": 0.25}, Shape(1, 2, 0.25)),
        (LAPTOP, 9, {}, Shape(1, 2, 0)),
        (LAPTOP, 1, {}, Shape(4, 2, 0)),
        (LAPTOP, 1, {"replicas": 1}, Shape(1, 8, 0)),
        (LAPTOP, 5, {"replicas": 8}, Shape(8, 1, 0)),
    ],
)
def test_default_shapes(nodes, cells, wanted, shape):
    assert choose_shape(Resources(**wanted), nodes, cells) == shape and shape.fits(nodes)


def test_what_cannot_fit():
    assert Shape(8, 1, 0.6).fits(GPUS) and not Shape(9, 1, 0.6).fits(GPUS)
    assert "gpus_per_replica" in str(refuse_shape(Shape(1, 1, 1), LAPTOP)) and "here (8 CPUs" in str(
        refuse_shape(Shape(1, 9, 0), LAPTOP)
    )


@pytest.mark.parametrize(("affinity", "slurm"), [(1, ""), (64, "1")])
def test_an_allocation_is_respected(monkeypatch, affinity, slurm):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)), raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    assert allotted_cpus() == 1
