import os
import tempfile

# Set before anything imports Ray, MLflow or the AWS client: tests talk to loopback alone.
os.environ.update(
    MASKSWEEP_CACHE=(_CACHE := tempfile.TemporaryDirectory(prefix="masksweep-cache")).name,
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
)
for _name in ("MLFLOW_TRACKING_URI", "MASKSWEEP_STORE", "RAY_ADDRESS"):
    os.environ.pop(_name, None)

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.common import SHARED

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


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
