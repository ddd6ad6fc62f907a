"""What a check says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tasks.core.errors import one_line


class CheckFailed(Exception):
    """A result that is wrong."""


class CheckWarning(Exception):
    """Something that makes a sweep slower, but not wrong. The text includes the remedy."""


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "FAILED"]
    detail: str

    def __str__(self) -> str:
        return f"{self.status:<8}{self.check}: {self.detail}"


def finding_of(check: str, work: Callable[[], str | None], remedy: str) -> Finding:
    """`work` returns what it measured, or raises."""
    try:
        return Finding(check, "ok", work() or "")
    except CheckWarning as warning:
        return Finding(check, "warning", str(warning))
    except Exception as error:
        cause = error if isinstance(error, CheckFailed) else f"{type(error).__name__}: {error}"
        return Finding(check, "FAILED", f"{one_line(cause).rstrip('.')}. {remedy}")
