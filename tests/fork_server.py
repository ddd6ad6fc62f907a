"""Starts Python processes for the tests by forking one that has already imported the large libraries.

A run on Ray is about ten Python processes, and importing Ray, MLflow and PyTorch is nearly all of their work. A "warm"
process skips that, and so do the Python processes that it starts. It still imports masksweep afresh.

There are two servers, each with a `python` command (tests/fork_client.py) in its folder. The launcher's has no PyTorch,
because a launcher that finds PyTorch imported plans in another way. The full one serves every other process.
"""

import contextlib
import fcntl
import gc
import importlib
import io
import marshal
import multiprocessing
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER_VARIABLE = "MASKSWEEP_TEST_FORKS"
LAUNCHER, FULL = "launcher", "full"
PRELOADED = {
    LAUNCHER: """
        alembic.command optuna pandas pyarrow.compute pyarrow.dataset pyarrow.parquet rich.progress ruamel.yaml
        scipy.special sqlalchemy.dialects.sqlite tenacity typer
        mlflow.pyfunc mlflow.store.model_registry.sqlalchemy_store mlflow.store.tracking.sqlalchemy_store
        ray.job_submission ray.tune ray.tune.search.optuna
    """,
    FULL: """
        safetensors.torch timm.optim torch._dynamo torch.distributed.fsdp fastapi flask uvicorn
        ray.autoscaler._private.monitor ray.autoscaler.v2.autoscaler ray.dashboard.http_server_agent
        ray.dashboard.modules.aggregator.aggregator_agent ray.dashboard.modules.job.job_agent
        ray.dashboard.modules.log.log_agent ray.dashboard.modules.reporter.reporter_agent
        ray.dashboard.modules.reporter.reporter_head ray.dashboard.modules.state.state_head
    """,
}
# Otherwise Ray's agents end unless the raylet is their parent process.
RAY_SETTINGS = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}


def warm_python(kind=FULL):
    """Return the path of a `python` that starts warm, or of the ordinary one if no server is running."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return str(Path(folder, kind, "python")) if folder else sys.executable


@contextlib.contextmanager
def running_in(folder):
    """Run the servers, for this process and its children. They import nothing until they are first asked to fork."""
    (folder / "interpreter").symlink_to(os.path.realpath(sys.executable))
    client = f"#!{folder}/interpreter -IS\n" + Path(__file__).with_name("fork_client.py").read_text()
    descriptors = []
    for kind in PRELOADED:
        (folder / kind).mkdir()
        (folder / kind / "python").write_text(client)
        (folder / kind / "python").chmod(0o700)
        listener = socket.create_server(str(folder / kind / "socket"), family=socket.AF_UNIX)
        descriptors.append(listener.detach())
    os.environ.update({FOLDER_VARIABLE: str(folder), "MASKSWEEP_TEST_PYTHON": sys.executable})
    command = [sys.executable, "-u", "-m", "tests.fork_server", *map(str, descriptors)]
    options = {"cwd": ROOT, "env": os.environ | RAY_SETTINGS, "pass_fds": descriptors, "start_new_session": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, **options):
        for descriptor in descriptors:
            os.close(descriptor)
        yield
    del os.environ[FOLDER_VARIABLE]


def _wait_for_client(*listeners):
    """Wait for a connection. End this process if its input is closed, which means that the tests are over."""
    if sys.stdin in select.select([sys.stdin, *listeners], [], [])[0]:
        os._exit(0)


def _preload(kind):
    for name in PRELOADED[kind].split():
        with contextlib.suppress(ImportError):  # another version of a library may lack the module
            importlib.import_module(name)
    gc.freeze()


def _serve(listener):
    """Fork for each client. Return only in a fork, with the client's request and open files."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while True:
        _wait_for_client(listener)
        client, _ = listener.accept()
        if os.fork() == 0:
            break
        client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    listener.close()
    try:
        _, descriptors, _, _ = socket.recv_fds(client, 1, 250)
        with client.makefile("rb") as stream:
            request = marshal.load(stream)
    except (EOFError, OSError):  # the client has been killed already
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    if fork := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        _supervise(fork, client)
    client.close()
    return request, descriptors


def _supervise(fork, client):
    """Send the client its fork's id and then its exit code. Kill the fork if the client ends first."""
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % fork)
        select.select([client, os.pidfd_open(fork)], [], [])
    os.kill(fork, signal.SIGKILL)
    _, status = os.waitpid(fork, 0)
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _reopen_output():
    """Make new stream objects, because the server's remember what kind of file they were opened on."""
    for name, number in (("stdout", 1), ("stderr", 2)):
        stream = io.TextIOWrapper(
            io.FileIO(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _take_the_clients_place(request, descriptors):
    os.setpgid(0, 0)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"] | RAY_SETTINGS)  # with HOME, which keeps Ray from the metadata addresses
    out_of_the_way = max(request["descriptors"] + descriptors) + 1
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, out_of_the_way) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, number in zip(copies, request["descriptors"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    _reopen_output()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    sys.executable = warm_python()
    multiprocessing.set_executable(sys.executable)
    sys.modules["tempfile"].tempdir = None  # so that TMPDIR is read again
    sys.modules["numpy"].random.seed()
    sys.modules["ray"]._raylet.Config.initialize("")  # so that RAY_AUTH_MODE and the like are read again


def _run_as_python(arguments, library_paths):
    """Do what `python ARGUMENTS` does. Of the interpreter's options, only -P has any effect."""
    safe_path = bool(os.environ.get("PYTHONSAFEPATH"))
    while arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"):
        safe_path |= arguments.pop(0) == "-P"
    first = {"-c": "", "-m": os.getcwd()}.get(arguments[0], os.path.dirname(os.path.realpath(arguments[0])))
    given = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:] = ([] if safe_path else [first]) + given + library_paths
    importlib.invalidate_caches()
    sys.modules["__main__"] = main_module = types.ModuleType("__main__")
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], vars(main_module))
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def main():
    from tests import ready_database

    for_launchers, for_others = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    _wait_for_client(for_launchers, for_others)
    gc.set_threshold(100_000)
    _preload(LAUNCHER)
    ready_database.install()
    if os.fork():
        listener = for_launchers
        for_others.close()
    else:
        listener = for_others
        for_launchers.close()
        _preload(FULL)
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    library_paths = [path for path in sys.path[1:] if path not in given]
    request, descriptors = _serve(listener)
    _take_the_clients_place(request, descriptors)
    _run_as_python(request["arguments"], library_paths)


if __name__ == "__main__":
    main()
