"""One `masksweep run` from start to end. Begin reading at `launch.py`, and then `sweep_run.py`."""
