"""Turns a sweep's stored results into tables, figures and one HTML page, without needing its data or models.

Start with `contents.py`, which lists what a report holds, and `estimates.py`, which defines the two types that the
other modules work with: `Configuration` and `PooledResult`.
"""
