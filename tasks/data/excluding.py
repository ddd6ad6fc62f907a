"""A data set's `exclude` patterns, which leave files out on purpose."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from tasks.data.listing import composed


def _parts(path: str) -> list[str]:
    return [part for part in composed(path).lower().replace("\\", "/").split("/") if part not in ("", ".", "**")]


class Exclusion:
    """Tells which paths under a data set's folder are excluded, much as a .gitignore file does.

    A pattern matches a file or a folder at any depth, in any letter case, and `*` stops at a slash. A pattern that
    starts with a slash matches only from the data set's folder.
    """

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self.patterns = tuple(patterns)
        self._rules = [(pattern.startswith("/"), _parts(pattern)) for pattern in patterns if _parts(pattern)]

    def matches(self, *path: str) -> bool:
        """Whether the path, which may be given in pieces, or one of the folders on it is excluded."""
        if not self._rules:
            return False
        parts = _parts("/".join(path))
        return any(
            all(map(fnmatchcase, parts[start:], rule))
            for anchored, rule in self._rules
            for start in range(len(parts) - len(rule) + 1)
            if start == 0 or not anchored
        )
