"""Why a cell was given up after its retries, in the words of whoever knows."""

import re
from contextlib import suppress
from pathlib import Path

from orchestrator.cluster.trial_replicas import CONNECTING
from orchestrator.cluster.watch import SilentReplica
from orchestrator.execute.sequence import PeersLost
from tasks.core.errors import one_line

RETRIES = 3


def nccl_complaint(log: Path, start: int) -> str:
    """NCCL's watchdog aborts a replica instead of raising, so its words are only in Ray's log, after byte `start`."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - (1 << 20)))
        lines = re.findall(rb"(?:NCCL error|nccl\w+Error|Watchdog caught|Last error:\s).*", file.read())
        return one_line(b" ".join(list(dict.fromkeys(lines))[-3:]).decode(errors="replace"))
    return ""


def why_given_up(error: BaseException | None, from_nccl: str = "") -> str:
    """The last failure in its own words, since only Ray and NCCL know whether memory or the network was at fault."""
    if from_nccl:
        return f"its processes died again and again, and NCCL said: {from_nccl} ({CONNECTING})"
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, PeersLost):
        return f"its replicas lost each other {RETRIES + 1} times: {cause} ({CONNECTING})"
    if isinstance(cause, SilentReplica):
        return (
            f"it was restarted {RETRIES} times, and still {cause}. If that is no fault, raise resources.stall_seconds."
        )
    return f"its processes died {RETRIES + 1} times. Ray said: {one_line(cause or 'nothing')[-1200:]}"
