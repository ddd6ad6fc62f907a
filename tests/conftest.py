import gc
import os
import tempfile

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
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
)
# Without bytecode, each of some 150 processes would compile the packages again.
for _name in ("MLFLOW_TRACKING_URI", "MASKSWEEP_STORE", "RAY_ADDRESS", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(_name, None)

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.common import SHARED
from tasks.core.registry import DATASETS, EVALUATIONS, STRATEGIES

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(os.cpu_count() // 2, 1))


@pytest.fixture(autouse=True)
def what_lasts_is_frozen():
    """As in a replica, the collection after each cell need not visit what imports and earlier tests have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "expected").is_dir():
        pytest.skip(f"the reference data is not at {SHARED}; set MASKSWEEP_SHARED")
    return SHARED


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty folder as the current one."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def plug_ins_end_with_their_test(monkeypatch):
    for registry in (DATASETS, EVALUATIONS, STRATEGIES):
        registry.all()
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))
