"""The command line, with a file for each verb. Each imports what it needs when it runs, so --help answers at once."""

from orchestrator.cli.app import main

__all__ = ["main"]
