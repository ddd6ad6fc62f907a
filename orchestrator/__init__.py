"""The internal package that runs sweeps: sweep files, planning, the store, Ray, MLflow and the command line.

Users import `masksweep` instead.
"""

PART_OF = "masksweep"  # tells this package from a user's module of the same name

DEFAULT_STORE = "results"
"""The folder that holds results when the user names no store."""
STORE_VARIABLE = "MASKSWEEP_STORE"
"""The environment variable that names another default store."""
