"""Submitting a sweep as a Ray job. The job is this same `run` or `doctor`, on the cluster's head."""

import dataclasses
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from orchestrator.provenance import CODE
from orchestrator.redaction import redact
from orchestrator.sweep.document import Document
from orchestrator.terminal import Terminal
from orchestrator.tracking import EXPERIMENT_VARIABLE
from tasks.errors import InputError

BUNDLE = "sweep.json"
STORE_VARIABLE, TRACKING_VARIABLE = "MASKSWEEP_STORE", "MLFLOW_TRACKING_URI"


def submit(
    document: Document | None,
    store: str,
    address: str,
    tracking_uri: str | None,
    redo: list[str],
    detach: bool,
    terminal: Terminal,
) -> int:
    """Returns the job's exit code, or 0 once a detached job has been accepted. With no sweep, the job is `doctor`."""
    from ray.job_submission import JobSubmissionClient

    # URIs may hold credentials, so they travel in the environment and not in the command, which Ray logs.
    variables = {STORE_VARIABLE: store, "PYTHONUNBUFFERED": "1"} | (
        {TRACKING_VARIABLE: tracking_uri} if tracking_uri else {}
    )
    variables |= {name: os.environ[name] for name in (EXPERIMENT_VARIABLE,) if name in os.environ}
    with tempfile.TemporaryDirectory() as folder:
        for path in CODE:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, Path(folder, path.name))
        Path(folder, BUNDLE).write_text(
            json.dumps({"document": document and dataclasses.asdict(document), "redo": redo})
        )
        try:
            for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # either would override the address given
                os.environ.pop(name, None)
            logging.disable(logging.INFO)
            client = JobSubmissionClient(address)
            job = client.submit_job(
                entrypoint="exec python -m orchestrator.cluster.jobs",
                runtime_env={
                    "working_dir": folder,
                    "excludes": ["__pycache__"],
                    "env_vars": variables | {"RAY_JOB_STOP_WAIT_TIME_S": "90"},
                },
                metadata={"sweep": document.name} if document else {},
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
    return _follow(client, job, terminal)


def _follow(client: Any, job: str, terminal: Terminal) -> int:
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: received.append(number))
    shown, stopped = 0, False
    while True:
        try:
            if received and not stopped:
                stopped = client.stop_job(job) or True
            info = client.get_job_info(job)
            log = client.get_job_logs(job)
        except (OSError, RuntimeError) as error:
            raise InputError(f"lost contact with job {job}, which goes on by itself: {redact(error)}") from error
        terminal.write(log[shown:])
        shown = len(log)
        if info.status.is_terminal():
            break
        time.sleep(1)
    if received or info.status == "STOPPED":
        return 128 + (received[0] if received else signal.SIGTERM)
    if info.status == "FAILED" and info.driver_exit_code not in (1, 2):
        terminal.warn(f"the job failed: {str(info.message).splitlines()[0]} Submit it again to resume.")
    return 0 if info.status == "SUCCEEDED" else 2 if info.driver_exit_code == 2 else 1


def _run_on_head() -> int:
    from orchestrator.doctor.examining import examine
    from orchestrator.running import run_sweep

    bundle, terminal = json.loads(Path(BUNDLE).read_text()), Terminal()
    try:
        if bundle["document"] is None:
            return examine(os.environ[STORE_VARIABLE], "auto", terminal)
        document, store = Document(**bundle["document"]), os.environ[STORE_VARIABLE]
        return run_sweep(document, store, "auto", os.environ.get(TRACKING_VARIABLE), bundle["redo"], terminal)
    except InputError as error:
        terminal.error(error)
        return 2


if __name__ == "__main__":
    sys.exit(_run_on_head())
