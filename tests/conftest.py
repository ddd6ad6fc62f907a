"""Settings and fixtures for all the tests.

PyTorch is imported only inside fixtures, because xdist's controller loads this file before it starts the workers.
"""

import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

gc.set_threshold(100_000)  # as the command does

# Set before anything imports Ray, MLflow or the AWS client: tests talk to loopback alone.
os.environ.update(
    MASKSWEEP_CACHE=(_CACHE := tempfile.TemporaryDirectory(prefix="masksweep-cache")).name,
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_worker_niceness="0",  # or the other test worker starves them
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_OVERRIDE_RESOURCES='{"GPU": 1}',  # as on a Mac, so that a test which would take a GPU by accident fails here
    OMP_WAIT_POLICY="PASSIVE",  # or idle threads spin, at the other test worker's cost
    OPENBLAS_NUM_THREADS="1",
    TORCHINDUCTOR_VEC_ISA_OK="1",  # or torch.compile first builds and runs a probe for each of the CPU's vector units
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
)
# Without bytecode, every process would compile the packages again.
for _name in ("MLFLOW_TRACKING_URI", "MASKSWEEP_STORE", "RAY_ADDRESS", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(_name, None)
sys.dont_write_bytecode = False

import pytest
from hypothesis import HealthCheck, settings

from tests import fork_server, ready_database

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every process afresh, without the fork server")


def pytest_configure(config):
    """Set up what all of xdist's workers share: the fork server, and the place for a ready MLflow database."""
    if hasattr(config, "workerinput"):
        return
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mt", dir="/tmp")))  # short, for sockets
    os.environ[ready_database.FILE_VARIABLE] = str(folder / "mlflow.db")
    if sys.platform == "linux" and not config.getoption("cold"):
        stack.enter_context(fork_server.running_in(folder))


def pytest_collection_modifyitems(items):
    """Put the files with heavy tests first, so that xdist's workers end with short files and finish together."""
    heavy_files = {item.path for item in items if item.get_closest_marker("heavy")}
    items.sort(key=lambda item: item.path not in heavy_files)


@pytest.fixture(scope="session", autouse=True)
def process_settings():
    """Give each of xdist's two workers half of the cores, spawn processes warm, and have MLflow copy its databases."""
    import torch

    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(max(os.cpu_count() // 2, 1))
    multiprocessing.set_executable(fork_server.warm_python())
    if "mlflow" in sys.modules:  # a few tests that do not use it should not wait for its import
        ready_database.install()


@pytest.fixture(autouse=True)
def frozen_objects():
    """Hide what imports and earlier tests have made from the garbage collector, which runs after every cell."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    """Give the test copies of the registries, so that its plug-ins end with it."""
    from tasks.core.registry import ATTACK_METHODS, DATASETS, DEFENCES, EVALUATIONS, STRATEGIES

    for registry in (ATTACK_METHODS, DATASETS, DEFENCES, EVALUATIONS, STRATEGIES):
        registry.all()
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data. The test is skipped without it."""
    from benchmarks.common import SHARED

    if not (SHARED / "expected").is_dir():
        pytest.skip(f"the reference data is not at {SHARED}; set MASKSWEEP_SHARED")
    return SHARED


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty folder, which is the current one during the test."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
