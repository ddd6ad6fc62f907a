"""Lets `python -m orchestrator` start the masksweep command line."""

from orchestrator.cli import main

main()
