"""The errors that a store raises, and the rules for which file system failures are worth waiting out.

None of these errors is an `InputError`, a `ValueError` or an `OSError`. A handler that is meant for a missing or
malformed file therefore cannot mistake a failed read for one.
"""

import errno
import os
import re

from orchestrator.console.redaction import redact
from tasks.core.errors import MasksweepError, one_line


class StoreError(MasksweepError):
    """The store could not be read or written. The message names the file and the cause."""


class StoreFull(StoreError):
    """The store's disk or quota is used up."""


class StoreAway(StoreError):
    """The store failed in a way that may be temporary, such as a lost mount or a busy server."""

    def __init__(self, problem: str, remedy: str = "Once it is back, run the same command again.") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}. {self.remedy}"


class Damaged(StoreError):
    """A file in the store was read whole, but its content is not what was written."""


# Disk errors that waiting cannot cure. Any other may come from a network file system that has lost its server.
_LASTING_ON_DISK = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
    errno.ELOOP,
    errno.EINVAL,
    errno.EFBIG,
    None,
}
# Arrow reports an object store's answer only as text. Each pattern's first line is for S3, and its second for GCS.
_BUSY = re.compile(
    r"SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|REQUEST_TIMEOUT|HTTP status (408|429|5\d\d)"
    r"|Status\((UNAVAILABLE|INTERNAL|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED|ABORTED)"
)
_REFUSED = re.compile(
    r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE|HTTP status (30\d|40[0-5])|[Bb]ucket .* not found"
    r"|Status\((PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT|NOT_FOUND)"
)
_FULL = re.compile(r"StorageFull|QuotaExceeded")
_NO_CONNECTION = re.compile(r"NETWORK_CONNECTION|CURL error")


def store_error(error: Exception, doing: str, local: bool, has_answered: bool) -> StoreError:
    """Turn a file system's error into a `StoreError`, which is a `StoreAway` if waiting may cure it.

    Args:
        error: What the operating system or Arrow raised.
        doing: The words that complete "cannot ..." in the message.
        local: Whether the store is a folder, as opposed to a bucket.
        has_answered: Whether the store is known to work. Until then, a server that cannot be reached is taken for a
            wrong address, and is not waited for.
    """
    number = getattr(error, "errno", None)
    cause = os.strerror(number) if local and number else one_line(redact(error)).rstrip(".")
    problem = f"cannot {doing}: {cause}"
    if number in (errno.ENOSPC, errno.EDQUOT) or _FULL.search(cause):
        return StoreFull(f"{problem}. Free some space (masksweep prune may help), then run the same command again.")
    if local:
        may_pass = number not in _LASTING_ON_DISK and (has_answered or number != errno.ENOENT)
    elif has_answered:
        may_pass = not _REFUSED.search(cause)
    else:
        may_pass = bool(_BUSY.search(cause)) and not _NO_CONNECTION.search(cause)
    return StoreAway(problem) if may_pass else StoreError(f"{problem}. Fix that, then run the same command again.")
