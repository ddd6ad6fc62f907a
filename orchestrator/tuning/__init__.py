"""Hyperparameter tuning: what a sweep file's `tune:` section sets in motion.

Each dataset x model x strategy has one **study**. Its **candidates** are recipes, which are trained and then scored on
the holdout. They are compared at **rungs**, after a few epochs, where those that lag are stopped. The best that
finishes is the **winner**, and only winners are evaluated on the test split.

`study.py` makes every decision, with the help of `algorithms.py`. `study_planner.py` turns a study into cells, and
`summary.py` describes it to the user. What a study keeps in the store is defined in `store/studies.py`.
"""
