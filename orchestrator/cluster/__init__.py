"""Runs trials on Ray, whether a private one on this machine or a cluster. Begin reading at `ray_executor.py`."""
