"""Submits `masksweep run` or `masksweep doctor` to a cluster as a Ray job, and follows the job's log."""

import asyncio
import dataclasses
import json
import logging
import os
import shutil
import signal
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.console.redaction import redact
from orchestrator.console.terminal import Terminal
from orchestrator.store.provenance import CODE, USER_VARIABLE, user_name
from orchestrator.sweep.document import Document
from orchestrator.tracking.connection import EXPERIMENT_VARIABLE
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

ORDER_FILE = "job.json"
STORE_VARIABLE = "MASKSWEEP_STORE"
TRACKING_VARIABLE = "MLFLOW_TRACKING_URI"


@dataclass(frozen=True)
class JobOrder:
    """The instructions that are sent with a submitted Ray job.

    The job runs the sweep in `document` or, if that is None, the checks of `masksweep doctor`.
    """

    document: Document | None = None
    redo: list[str] = field(default_factory=list)
    upload_weights: bool = True

    @classmethod
    def read(cls) -> "JobOrder":
        """Read the instructions of the job that this process is running, from its working folder."""
        saved = json.loads(Path(ORDER_FILE).read_text())
        return cls(saved["document"] and Document(**saved["document"]), saved["redo"], saved["upload_weights"])


def submit(
    order: JobOrder, store: str, address: str, tracking_uri: str | None, detach: bool, terminal: Terminal
) -> int:
    """Submit a job to the Ray dashboard at `address`, and return its exit code. With `detach`, return 0 at once."""
    from ray.job_submission import JobSubmissionClient

    # URIs may hold credentials, so they travel in the environment and not in the command, which Ray logs.
    variables = {STORE_VARIABLE: store, USER_VARIABLE: user_name() or "", "PYTHONUNBUFFERED": "1"}
    if tracking_uri:
        variables[TRACKING_VARIABLE] = tracking_uri
    if EXPERIMENT_VARIABLE in os.environ:
        variables[EXPERIMENT_VARIABLE] = os.environ[EXPERIMENT_VARIABLE]
    with tempfile.TemporaryDirectory() as folder:
        for path in CODE:
            shutil.copytree(path, Path(folder, path.name))
        Path(folder, ORDER_FILE).write_text(json.dumps(dataclasses.asdict(order)))
        try:
            for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # either would override the address given
                os.environ.pop(name, None)
            logging.disable(logging.INFO)
            client = JobSubmissionClient(address)
            job = client.submit_job(
                entrypoint="exec python -m orchestrator.run.job",
                runtime_env={
                    "working_dir": folder,
                    "excludes": ["__pycache__"],
                    "env_vars": variables | {"RAY_JOB_STOP_WAIT_TIME_S": "90"},
                },
                metadata={"sweep": order.document.name} if order.document else {},
            )
        except Exception as error:
            raise InputError(
                f"cannot submit a job to {redact(address)}: {redact(error)}. Give the Ray dashboard's address, and set "
                "RAY_AUTH_MODE=token and RAY_AUTH_TOKEN if the cluster asks for them."
            ) from error
    terminal.say(f"Submitted job {job}.")
    if detach:
        terminal.say(f"Follow it with: ray job logs --follow --address {redact(address)} {job}")
        return 0
    return asyncio.run(_follow(client, job, terminal))


async def _follow(client: "JobSubmissionClient", job: str, terminal: Terminal) -> int:
    """Print a job's log until the job ends, and return its exit code. Ctrl-C has the job save its work and stop."""
    received: list[int] = []

    def stop(number: int) -> None:
        received.append(number)
        try:
            client.stop_job(job)
        except (OSError, RuntimeError) as error:
            terminal.warn(f"job {job} could not be stopped, and goes on: {redact(error)}")

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        async for text in client.tail_job_logs(job):
            terminal.write(text)
    except Exception as error:  # as behind a proxy that passes no WebSocket
        terminal.warn(f"the job's log broke off: {redact(error)}. Waiting for the job to end.")
    try:
        info = client.get_job_info(job)
        while not info.status.is_terminal():
            await asyncio.sleep(1)
            info = client.get_job_info(job)
    except (OSError, RuntimeError) as error:
        raise InputError(f"lost contact with job {job}, which goes on by itself: {redact(error)}") from error
    if received or info.status == "STOPPED":
        return 128 + (received[0] if received else signal.SIGTERM)
    if info.status == "FAILED" and info.driver_exit_code not in (1, 2):
        terminal.warn(f"the job failed: {str(info.message).splitlines()[0]} Submit it again to resume.")
    if info.status == "SUCCEEDED":
        return 0
    return 2 if info.driver_exit_code == 2 else 1
