"""Runs one cell's steps on its replicas. Nothing here imports Ray.

A trial follows `step_sequence.py`, which sends the typed `requests.py` to each `replica.py`. The replicas do the work
in `training.py` and `evaluation.py`. `executor.py` is the interface to whatever runs the trials.
"""
