"""The masksweep command line, with one module per command.

Each command makes its slow imports only when it runs, so that --help answers at once.
"""

from orchestrator.cli.app import main

__all__ = ["main"]
