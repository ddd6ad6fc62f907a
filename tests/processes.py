"""Real processes on loopback: the command, a Ray cluster, and servers. Each is ended by its own id."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

from orchestrator.cluster.session import private_home
from tests.fork_server import LAUNCHER, warm_python
from tests.helpers import environment, free_port, listening, wait_until

MASKSWEEP = str(Path(sys.executable).with_name("masksweep"))
_ON_TERMINAL = """
import os, signal, sys
os.login_tty(os.dup(0))
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
os.execv(sys.argv[1], sys.argv[1:])
"""


class Launched:
    """A running command. Leaving it as a context manager kills it and its descendants.

    The descendants are found by a mark in their environment.
    """

    def __init__(self, *command, cwd=".", stdin=None, terminal=False, cold=False, **variables):
        """Start the command, with `variables` added to its environment.

        `masksweep` starts warm (see tests/fork_server.py). Pass `cold` to test how its processes start or end. With
        `terminal`, the command leads a session on a terminal of its own, and its output is not kept.
        """
        if command[0] == MASKSWEEP and not cold:
            command = (warm_python(LAUNCHER), *command)
        if terminal:
            self._terminal, stdin = os.openpty()
            command = (sys.executable, "-c", _ON_TERMINAL, *command)
        self.mark, self.log = uuid.uuid4().hex, tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        with open(self.log.name, "a") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                env=environment(TEST_MARK=self.mark, SPT_NOENV="1", **variables),
                stdin=stdin or subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                text=True,
                process_group=None if terminal else 0,
            )

    @property
    def text(self):
        """The output and errors so far."""
        return Path(self.log.name).read_text(errors="replace")

    def survivors(self):
        """Return the command's processes that are still alive."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def signal_every_process(self, number):
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def close_terminal(self):
        """Close the terminal and send SIGHUP to the whole job, as a shell does when its window is closed."""
        os.close(self._terminal)
        self.signal_every_process(signal.SIGHUP)

    def until(self, condition):
        """Wait until `condition()` gives a true value, and return it. Fail if the command ends first."""
        return wait_until(condition, process=self.process)

    def ends_with(self, code):
        """Check that the command ends with this code, no traceback and no process left. Return its output."""
        assert self.process.wait(400) == code, f"it ended with {self.process.returncode}:\n{self.text}"
        assert "Traceback" not in self.text, self.text
        wait_until(lambda: not self.survivors(), 40)
        return self.text

    def __enter__(self):
        return self

    def __exit__(self, *error):
        print(self.text[-4000:])
        self.signal_every_process(signal.SIGKILL)
        self.process.wait()
        self.log.close()


def launch(*arguments, **options):
    """Start `masksweep ARGUMENTS`."""
    return Launched(MASKSWEEP, *arguments, **options)


def run(*arguments, code=0, **options):
    """Run `masksweep ARGUMENTS` to its end, check its exit code, and return its output."""
    with launch(*arguments, **options) as launched:
        return launched.ends_with(code)


@contextlib.contextmanager
def server(*command, port, **options):
    """Start a command, and wait until it listens on the port."""
    with Launched(*command, **options) as launched:
        launched.until(lambda: listening(port))
        yield launched


_CLUSTER = """
import sys, time, uuid
from ray.cluster_utils import Cluster
small = {"object_store_memory": 100 << 20}
cluster = Cluster(enable_token_auth=False)
# The job agent's usual port is taken whenever another test has Ray running.
ports = {"dashboard_port": int(sys.argv[1]), "dashboard_agent_listen_port": int(sys.argv[2])}
cluster.add_node(num_cpus=0, num_gpus=0, include_dashboard=True, **ports, **small)
def add():  # a node unpacks shipped code afresh, so each needs its own folder, as on a real cluster
    return cluster.add_node(num_cpus=1, num_gpus=0, runtime_env_dir_name=uuid.uuid4().hex, **small)
nodes = [add(), add()]
from ray._raylet import GcsClient
agent = f"DASHBOARD_AGENT_ADDR_NODE_ID_PREFIX:{cluster.head_node.node_id}".encode()
while not GcsClient(address=cluster.address).internal_kv_get(agent, namespace=b"dashboard"):  # it takes the jobs
    time.sleep(0.05)
print("ADDRESS", cluster.address, flush=True)
for line in sys.stdin:
    (node,) = [node for node in nodes if node.node_id == line.strip()]
    cluster.remove_node(node, allow_graceful=False)
    nodes.append(add())
cluster.shutdown()
"""


@contextlib.contextmanager
def three_nodes(cold=False, **more):
    """Run a Ray cluster: a head without resources, and two nodes of one CPU each.

    `replace_node(id)` kills a node and adds another. A launcher needs `variables` in its environment to join.
    Pass `cold` with a variable that a library reads as it is imported, such as PyTorch's `CXX`.
    """
    python, launcher = (sys.executable, sys.executable) if cold else (warm_python(), warm_python(LAUNCHER))
    with tempfile.TemporaryDirectory(prefix="mc", dir="/tmp", ignore_cleanup_errors=True) as folder:
        port, variables = free_port(), {"HOME": str(private_home(Path(folder, "home"))), "RAY_TMPDIR": folder}
        variables |= {
            "PATH": f"{Path(launcher).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "disabled",
            "RAY_OVERRIDE_RESOURCES": "{}",
        } | more
        variables |= {"RAY_health_check_period_ms": "200", "RAY_health_check_initial_delay_ms": "1000"}
        command = python, "-c", _CLUSTER, port, free_port()
        with Launched(*command, cwd=folder, stdin=subprocess.PIPE, **variables) as cluster:
            cluster.until(lambda: "ADDRESS" in cluster.text)
            cluster.address, cluster.dashboard = cluster.text.split("ADDRESS")[1].split()[0], f"http://127.0.0.1:{port}"
            cluster.variables = {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "disabled"}
            cluster.replace_node = lambda node: print(node, file=cluster.process.stdin, flush=True)
            yield cluster
            cluster.process.stdin.close()
            cluster.process.wait(60)


@contextlib.contextmanager
def tracking_server(folder, port=None):
    """Run an MLflow server, with its database and artifacts in the folder."""
    folder.mkdir(exist_ok=True)
    port = port or free_port()
    options = ["--backend-store-uri", f"sqlite:///{folder}/server.db", "--port", port, "--workers", 1]
    command = warm_python(), "-m", "mlflow", "server", *options
    with server(*command, port=port, cwd=folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as launched:
        launched.uri = f"http://127.0.0.1:{port}"
        yield launched
