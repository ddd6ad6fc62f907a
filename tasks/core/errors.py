"""Errors that are shown without a traceback, and the wording that their messages share."""

import difflib
from collections.abc import Iterable


class MasksweepError(Exception):
    """The base of every error that masksweep explains in words. The command shows these without a traceback."""


class InputError(MasksweepError, ValueError):
    """Bad input. The message says what is wrong, where, and the remedy."""


class MissingInput(InputError):
    """Data or weights that are not on this machine. `fetchable` means that `run` will download them."""

    def __init__(self, message: str, fetchable: bool = False) -> None:
        super().__init__(message)
        self.fetchable = fetchable


class Diverged(InputError):
    """A training's loss is no longer a number."""


class NotApplicable(Exception):
    """A study that makes no sense for this model or data set. The rest of the grid still runs."""


class TeamBroken(Exception):
    """A collective failed, in its library's own words: another replica has died, or cannot be reached."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence with the nearest valid choice, and all of them when they are few."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(str(word).lower(), options, n=1, cutoff=0.6)
    parts = [f"Did you mean '{nearest[0]}'?"] if nearest else []
    if 0 < len(options) <= 20:
        parts.append(f"Choose from: {', '.join(options)}.")
    return " ".join(parts)


def one_line(text: object) -> str:
    """All of another library's message, whose last line often holds the cause."""
    return " ".join(str(text).split())


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
