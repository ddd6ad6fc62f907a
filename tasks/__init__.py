"""The scientific half of masksweep: data sets, models, training, defences and evaluations.

This package is internal, so users should import `masksweep` instead. Nothing here imports Ray or MLflow.
"""

PART_OF = "masksweep"  # distinguishes this package from a user's module that is also called `tasks`
