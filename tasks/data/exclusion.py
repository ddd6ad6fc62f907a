"""Matching file paths against a data set's `exclude` patterns."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from tasks.data.file_listing import composed


def _parts(path: str) -> list[str]:
    """Split a path or pattern into its lower-case components, accepting both kinds of slash."""
    return [part for part in composed(path).lower().replace("\\", "/").split("/") if part not in ("", ".", "**")]


class Exclusion:
    """A set of patterns for the paths to leave out of a data set, much like a .gitignore file.

    A pattern matches a file or a folder at any depth, in any letter case, and `*` stops at a slash. A pattern that
    starts with a slash matches only from the data set's folder.
    """

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self.patterns = tuple(patterns)
        self._rules = [(pattern.startswith("/"), _parts(pattern)) for pattern in patterns if _parts(pattern)]

    def matches(self, *path: str) -> bool:
        """Return whether a path, or any folder above it, is excluded. The path may be given in several pieces."""
        if not self._rules:
            return False
        parts = _parts("/".join(path))
        return any(
            all(map(fnmatchcase, parts[start:], rule))
            for anchored, rule in self._rules
            for start in range(len(parts) - len(rule) + 1)
            if start == 0 or not anchored
        )
