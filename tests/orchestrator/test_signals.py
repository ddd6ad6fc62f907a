"""Ctrl-C, SIGTERM and a closed terminal make a real run save its work, so that none of it is done twice."""

import re
import signal
import subprocess
import sys

import mlflow
import psutil
import pytest

from tests.helpers import command, environment, run_here
from tests.scenes import REPLICAS, STEPS, Scene

NO_TIMED_CHECKPOINTS = "resources.checkpoint_seconds=300"


def stop_with_ctrl_c(scene):
    in_training = scene.slow_training(at_step=2)
    with scene.launch(NO_TIMED_CHECKPOINTS) as launched:
        launched.until(in_training)
        launched.process.send_signal(signal.SIGINT)
        assert "To resume" in launched.ends_with(128 + signal.SIGINT)
    client = mlflow.MlflowClient(f"sqlite:///{scene.store}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("s").experiment_id])
    assert run.info.status == "KILLED"


def stop_with_signals_to_every_process(scene):
    """Close the run's terminal, and then send SIGTERM to each of its processes, as SLURM does.

    Its model starts and terminates processes of its own, which the run's handling of signals must not prevent.
    """
    in_training = scene.slow_training(at_step=len(scene.calls()) // REPLICAS + 2)
    with scene.launch(NO_TIMED_CHECKPOINTS, terminal=True, ENDS_ITS_CHILDREN="1") as launched:
        launched.until(in_training)
        second = command("run", scene.folder / "s.yaml", "--store", scene.store)
        assert second.code == 2
        named = psutil.Process(int(re.search(r"process (\d+)", second.text)[1]))
        assert scene.folder.samefile(named.cwd())
        launched.close_terminal()
        launched.signal_every_process(signal.SIGTERM)
        launched.ends_with(128 + signal.SIGHUP)


def stop_with_sigterm_while_certifying(scene, undisturbed):
    certifying = scene.slow_certifying(undisturbed)
    with scene.launch() as launched:
        launched.until(certifying)
        assert "1 running" in command("status", "s", "--store", scene.store).text
        launched.process.terminate()
        assert "with the work so far saved" in launched.ends_with(128 + signal.SIGTERM)


@pytest.mark.heavy
def test_signals_save_and_a_second_launcher_is_turned_away(undisturbed, tmp_path):
    scene = Scene(tmp_path)
    stop_with_ctrl_c(scene)
    stop_with_signals_to_every_process(scene)
    assert len(scene.calls()) < REPLICAS * STEPS
    assert list(tmp_path.glob("results/work/*/checkpoint"))
    stop_with_sigterm_while_certifying(scene, undisturbed)
    run_here(file=tmp_path / "s.yaml", location=scene.store)
    scene.check_against(undisturbed, kills_in_training=0)


HANGS = """
import ctypes, os, signal, threading
from orchestrator.console import interruption, terminal
interruption.EXIT_SECONDS_ON_SIGTERM = 0.1
with interruption.Interruption(terminal.Terminal()):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
    lock, library = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    library.pthread_mutex_lock(lock), library.pthread_mutex_lock(lock)
"""


def test_sigterm_ends_a_launcher_that_hangs_in_a_library():
    assert subprocess.run([sys.executable, "-c", HANGS], env=environment(), timeout=60).returncode == 143
