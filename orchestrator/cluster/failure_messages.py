"""Words the error of a trial that was abandoned because its processes kept dying."""

import re
from pathlib import Path

from orchestrator.cluster.heartbeats import SilentReplica
from orchestrator.cluster.trial import RETRIES
from orchestrator.cluster.trial_replicas import CONNECTION_ADVICE
from orchestrator.execute.step_sequence import PeersLost
from tasks.core.errors import one_line

_NCCL_ERROR = re.compile(rb"(?:NCCL error|nccl\w+Error|Watchdog caught|Last error:\s).*")
_MOST_LOG_BYTES = 1 << 20


def nccl_complaint(log: Path, start: int) -> str:
    """Return the last NCCL errors in Ray's log after byte `start`, or an empty string.

    NCCL's watchdog aborts a replica instead of raising an exception, so its message is only in the log.
    """
    try:
        with log.open("rb") as file:
            file.seek(max(start, log.stat().st_size - _MOST_LOG_BYTES))
            distinct_lines = list(dict.fromkeys(_NCCL_ERROR.findall(file.read())))
    except OSError:
        return ""
    return one_line(b" ".join(distinct_lines[-3:]).decode(errors="replace"))


def final_failure_message(error: BaseException | None, from_nccl: str = "") -> str:
    """Explain why a trial was abandoned after its last retry, quoting Ray or NCCL, which alone know the cause."""
    if from_nccl:
        return f"its processes died again and again, and NCCL said: {from_nccl} ({CONNECTION_ADVICE})"
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, PeersLost):
        return f"its replicas lost each other {RETRIES + 1} times: {cause} ({CONNECTION_ADVICE})"
    if isinstance(cause, SilentReplica):
        return (
            f"it was restarted {RETRIES} times, and still {cause}. If that is no fault, raise resources.stall_seconds."
        )
    return f"its processes died {RETRIES + 1} times. Ray said: {one_line(cause or 'nothing')[-1200:]}"
