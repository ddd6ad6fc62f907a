"""Sweep files, planning, the store, Ray, MLflow and the command line. Internal: import `masksweep` instead."""

PART_OF = "masksweep"  # tells this package from a user's module of the same name
