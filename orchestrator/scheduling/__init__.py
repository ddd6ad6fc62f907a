"""Decides what runs next. This package is pure logic: it touches no store, no terminal and no Ray.

`trial_queue.py` hands out the `assignments.py` of a plan, lets idle slots help through `work_sharing.py`, and announces
what happens as `events.py`.
"""
