"""The errors that masksweep explains to the user, and functions that help to word their messages."""

import difflib
from collections.abc import Iterable


class MasksweepError(Exception):
    """The base class of the errors that masksweep explains in words, and shows without a traceback."""


class InputError(MasksweepError, ValueError):
    """The error for bad input, such as a wrong setting, an unreadable image or weights that do not fit the model.

    The message says what is wrong, where, and how to put it right. This is also a `ValueError`.
    """


class MissingInput(InputError):
    """The error for data or weights that are not on this machine. If `fetchable`, `masksweep run` can download them."""

    def __init__(self, message: str, fetchable: bool = False) -> None:
        super().__init__(message)
        self.fetchable = fetchable


class Diverged(InputError):
    """The error for a training whose loss has become NaN or infinite.

    No input is malformed here. It extends `InputError` because the remedy is also a change to the sweep file, usually a
    lower learning rate. So `except InputError` catches it too: catch `Diverged` first to tell the two apart.

    In an ordinary sweep it fails the cell. In hyperparameter tuning it only stops the candidate, and the study goes on.
    """


class NotApplicable(Exception):
    """The exception for an evaluation that makes no sense for a model or data set, such as attention maps of a CNN.

    Raise it with the reason as its message. That evaluation is skipped, and the rest of the sweep still runs.
    """


class TeamBroken(Exception):
    """The error for failed communication among the replicas that train one model together.

    Another replica has died or cannot be reached. The message is that of the communication library (gloo or NCCL).
    """


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a hint for a mistyped word: the closest valid choice, and the whole list of choices if it is short."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(str(word).lower(), options, n=1, cutoff=0.6)
    parts = [f"Did you mean '{nearest[0]}'?"] if nearest else []
    if 0 < len(options) <= 20:
        parts.append(f"Choose from: {', '.join(options)}.")
    return " ".join(parts)


def one_line(text: object) -> str:
    """Join another library's message into one line. All of it is kept, because the last line often holds the cause."""
    return " ".join(str(text).split())


def some(names: Iterable[object], most: int = 5) -> str:
    """List the first few names for a message and count the rest, as in "a, b, c and 4 more"."""
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
