"""The record of which optimisations a scorer has used, and which it has switched off."""

import logging

log = logging.getLogger(__name__)

REUSE = "reused activations"
COMPILED = "torch.compile"


class FastPathLog:
    """The names of the optimisations used in running a model, and of those that failed a check, with the causes."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.dropped: dict[str, str] = {}

    def drop(self, path: str, cause: object) -> None:
        """Record that an optimisation failed its check, and warn the user."""
        self.dropped[path] = str(cause)
        log.warning("scoring goes on without %s, more slowly but with the same results: %s", path, cause)
