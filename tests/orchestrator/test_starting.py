"""Starting and ending the command in awkward surroundings."""

import sys

import pytest

from orchestrator.cli.app import COMMANDS
from tasks.core import resource_limits
from tests.fork_server import LAUNCHER, warm_python
from tests.helpers import command, free_port, write_folders, write_sweep
from tests.processes import Launched, run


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
    monkeypatch.setattr(resource_limits, "CGROUPS", here)
    monkeypatch.setattr(resource_limits, "OWN_CGROUPS", here / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert resource_limits.allotted_cpus() == cpus


@pytest.mark.heavy
def test_the_address_that_is_given_wins_over_the_environment(here, monkeypatch):
    given, other = (f"127.0.0.1:{free_port()}" for _ in range(2))
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://{other}")
    text = run("run", write_sweep(), "--address", f"http://{given}", code=2, RAY_AUTH_MODE="disabled")
    assert text.count(given) == 2
    assert other not in text


@pytest.mark.heavy
def test_an_ascii_locale_takes_accented_names(here):
    write_folders("données", classes=("chèvre", "thé"))
    write_sweep(file="été.yaml", datasets=[{"name": "données", "path": "données"}])
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "ascii"}
    assert "donn\\xe9es tiny rand" in run("plan", "été.yaml", cold=True, **ascii_only)
    assert command("plan", "été.yaml").code == 0


@pytest.mark.parametrize("arguments", [("run", "quickstart"), ("doctor",)])
def test_native_windows_is_sent_to_wsl(here, monkeypatch, arguments):
    monkeypatch.setattr(sys, "platform", "win32")
    refused = command(*arguments)
    assert refused.code == 2
    assert "Use WSL" in refused.text


@pytest.mark.heavy
def test_help_loads_nothing_heavy_and_a_launcher_no_torch():
    script = (
        "import sys, masksweep, orchestrator.cli; assert not {'torch', 'ray', 'mlflow', 'pandas'} & sys.modules.keys();"
        "import orchestrator.run.sweep_run, orchestrator.cluster.tune_adapter; assert 'torch' not in sys.modules"
    )
    with Launched(sys.executable, "-c", script) as launched:
        launched.ends_with(0)
    assert "save-model" in command("--help").text
    assert command("--version").text.startswith("masksweep 0.")
    assert all(
        name in command("list").text for name in ("greedy_6x6", "salient_drop", "svhn", "unmasked_epochs", "quickstart")
    )


@pytest.mark.parametrize("verb", COMMANDS)
def test_every_verb_has_help(verb):
    """Some versions of typer crash here with some versions of click."""
    shown = command(verb, "--help")
    assert shown.code == 0
    assert f"Usage: masksweep {verb}" in shown.text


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
    with Launched(warm_python(LAUNCHER), "-c", _BUSY_WHILE_RAY_ENDS) as launched:
        assert "survived" in launched.ends_with(0)
