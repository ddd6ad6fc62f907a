"""Fixtures that several of the orchestrator's test files use."""

import sys

import pytest


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A `Scene` that has run to its end on Ray with nothing going wrong."""
    from tests.scenes import REPLICAS, STEPS, Scene

    scene = Scene(tmp_path_factory.mktemp("undisturbed"))
    with scene.launch() as launched:
        launched.ends_with(0)
    assert len(scene.calls()) == REPLICAS * STEPS
    return scene


@pytest.fixture
def warm_subprocesses(monkeypatch):
    """Have the Python processes that the product starts from within the test come from the fork server."""
    from tests.fork_server import LAUNCHER, warm_python

    monkeypatch.setattr(sys, "executable", warm_python(LAUNCHER))
