"""Sweep files, planning, the store, Ray, MLflow and the command line. Internal: import `masksweep` instead."""
