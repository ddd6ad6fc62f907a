"""Starts a private Ray that talks only to this machine, or joins a cluster, and cleans up afterwards."""

import contextlib
import gc
import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from orchestrator.console.environment import environment
from orchestrator.console.redaction import redact
from orchestrator.store.provenance import CODE, CODE_ROOT
from tasks.core.errors import InputError
from tasks.core.resource_limits import allotted_cpus

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under uv run, workers are started through uv, from another folder
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # the run keeps its own count
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000",
}
REAL_HOME = "MASKSWEEP_REAL_HOME"  # not a runtime_env, which would have every worker import Ray twice
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def private_home(folder: Path) -> Path:
    """Prepare a folder to serve as a Ray head's HOME, with the file that stops Ray probing cloud metadata addresses."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return folder


def restore_home() -> None:
    """Set HOME back to the user's in a worker of a Ray that we started, so it finds model caches and credentials."""
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(REAL_HOME)


def _no_proxy_for_loopback() -> dict[str, str]:
    """Return the no_proxy variables with loopback added. Otherwise Ray would send even local calls to a proxy."""
    users_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    lists = {"no_proxy": users_hosts, "NO_PROXY": users_hosts}
    if "no_grpc_proxy" in os.environ:
        lists["no_grpc_proxy"] = os.environ["no_grpc_proxy"]  # noqa: SIM112  # gRPC reads this spelling
    return {
        name: hosts if hosts == "*" else f"{hosts},127.0.0.1,localhost,::1".lstrip(",") for name, hosts in lists.items()
    }


@contextlib.contextmanager
def _children_outlive_signals() -> Iterator[None]:
    """Make any process that is started inside the block ignore SIGHUP and SIGTERM, by blocking those signals.

    A closed terminal, `timeout` and SLURM signal every process of a job, but Ray must stay up while trials save their
    work. When the block ends, this process's own SIGTERM handler is restored, because Ray replaces it.
    """
    handler = signal.getsignal(signal.SIGTERM)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM})
    try:
        yield
    except SystemExit as exit:  # Ray's handler has had a SIGTERM, through another thread
        raise SystemExit(128 + signal.SIGTERM if exit.code in (1, signal.SIGTERM) else exit.code) from None
    finally:
        signal.signal(signal.SIGTERM, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _reaped(scratch: str) -> contextlib.AbstractContextManager[Any]:
    """Start a clean-up process, and return it as a context manager.

    When the block ends, or if this process is killed, it kills Ray's processes and deletes the folder `scratch`.
    """
    command = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), str(os.getpid()), scratch]
    with _children_outlive_signals():
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


@contextlib.contextmanager
def ray_session(address: str | None) -> Iterator[Path]:
    """Join the cluster at `address`, or start Ray on this machine if it is None, and yield a scratch folder.

    Enter this before anything imports Ray, which reads its settings from the environment on import.
    """
    os.environ.update(QUIET)
    if address is None:
        # The token keeps other users of this machine from running code through the private Ray.
        os.environ.update(
            LOOPBACK_ONLY | _no_proxy_for_loopback(), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)
        )

    # Ray's sockets live in this folder, and a socket's path may have about 100 characters.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ms", dir=parent, ignore_cleanup_errors=True) as name, _reaped(name):
        scratch = Path(name)
        (scratch / "empty").mkdir()
        options: dict[str, Any] = {"address": address or "local", "logging_level": logging.WARNING}
        variables = {}
        if address is None:
            variables = _private_environment(scratch)
            options |= {"num_cpus": allotted_cpus(), "include_dashboard": False, "object_store_memory": 256 << 20}
            options["_temp_dir"] = name
        elif "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:  # a submitted job brings its code along
            options["runtime_env"] = {"py_modules": [str(path) for path in CODE]}
        try:
            # Workers import from the folder that Ray starts in, where a stray tasks.py would shadow our package.
            with contextlib.chdir(scratch / "empty"), environment(variables), _children_outlive_signals():
                _connect(options)
            yield scratch
        finally:
            _shut_down()


def _private_environment(scratch: Path) -> dict[str, str]:
    """Return the environment variables for a Ray that we start: its own HOME, and this process's import paths."""
    users_paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {
        "HOME": str(private_home(scratch / "home")),
        REAL_HOME: str(Path.home()),
        "PYTHONPATH": os.pathsep.join([str(CODE_ROOT), *users_paths]),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or site.getuserbase(),
    }


def _shut_down() -> None:
    """Leave the cluster, or end Ray if this process started it."""
    import ray

    # If another thread's collection freed one of Ray's references meanwhile, Ray would end the process with code 1.
    gc.collect()
    gc.disable()
    try:
        # Ray's processes have SIGTERM blocked and nothing to save, and Ray would give each a second to answer it.
        with mock.patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):
            ray.shutdown()
    finally:
        gc.enable()


def _without_head_services() -> contextlib.AbstractContextManager[Any]:
    """Return a context manager in which `ray.init` skips Ray's autoscaler and API server, which are slow to start.

    masksweep uses neither. `ray.init` has no option for this, so two of Ray's private methods are patched out.
    """
    return mock.patch.multiple(
        "ray._private.node.Node", start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT, create=True
    )


def _connect(options: dict[str, Any]) -> None:
    import ray

    address = options["address"]
    try:
        if address not in ("local", "auto"):  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        with _without_head_services():
            ray.init(**options)
    except Exception as error:
        if address == "local":
            raise InputError(f"a private Ray would not start: {error}. See the log for more.") from error
        raise InputError(
            f"cannot join the Ray cluster at {redact(address)}: {redact(error)}. Run this on one of its nodes, "
            "with its RAY_AUTH_MODE and RAY_AUTH_TOKEN if it has them, or submit a job with --address http://HEAD:8265."
        ) from error
