"""The science of masksweep. Internal: import `masksweep` instead. Nothing here imports Ray or MLflow."""

PART_OF = "masksweep"  # tells this package from a user's module of the same name
