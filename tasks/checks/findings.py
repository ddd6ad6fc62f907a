"""The outcome of a diagnostic check, and the exceptions by which a check reports a failure or a warning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tasks.core.errors import one_line


class CheckFailed(Exception):
    """Raised by a diagnostic check that found a wrong result."""


class CheckWarning(Exception):
    """Raised by a diagnostic check that found something slow but not wrong. The message includes the remedy."""


@dataclass(frozen=True)
class Finding:
    """The outcome of one diagnostic check: its name, its status, and a line of detail for the user."""

    check: str
    status: Literal["ok", "warning", "FAILED"]
    detail: str

    def __str__(self) -> str:
        return f"{self.status:<8}{self.check}: {self.detail}"


def finding_of(check: str, work: Callable[[], str | None], remedy: str) -> Finding:
    """Run a diagnostic check, and turn its return value or its exception into a `Finding`.

    `work` returns a description of what it measured, or raises. `remedy` is added to the message of a failure.
    """
    try:
        return Finding(check, "ok", work() or "")
    except CheckWarning as warning:
        return Finding(check, "warning", str(warning))
    except Exception as error:
        cause = error if isinstance(error, CheckFailed) else f"{type(error).__name__}: {error}"
        return Finding(check, "FAILED", f"{one_line(cause).rstrip('.')}. {remedy}")
