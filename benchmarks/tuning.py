"""A benchmark of tuning with ASHA: the epochs that it saves on 16 learning rates, and how good its winner is."""

import argparse
import contextlib
import io
import tempfile

import numpy as np
import pandas as pd

import masksweep
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.tuning.summary import study_summaries

RATES = [float(f"{rate:.2g}") for rate in np.geomspace(1e-4, 1e-2, 16)]


def _tune(store: str, seed: int, scheduler: str) -> tuple[pd.DataFrame, str]:
    """Tune the learning rate with one scheduler, and return the certified accuracies and the epochs spent."""
    overrides = {
        "strategies": ["rand"],
        "seeds": seed,
        "train.lr": RATES,
        "tune.trials": 16,
        "tune.scheduler": scheduler,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        table = masksweep.run("tune-digits", overrides, store=store)
    opened = OpenedSweep.open("tune-digits", [], store)
    return table[table["metric"] == "certified_accuracy"], study_summaries(opened.sweep, opened.states)[0].epochs_spent


def _winner(table: pd.DataFrame) -> str:
    """Format the winning candidate's learning rate and its holdout and test accuracies as table cells."""
    won = table[table["selected"]].set_index("split")
    return f"{won['train_lr']['test']:g} | {won['value']['holdout']:.1%} | {won['value']['test']:.1%}"


def compare(seed: int) -> None:
    """Tune with ASHA and with the full grid for one seed, and print a table row that compares their winners.

    ASHA goes first, so that the grid can reuse the candidates that ASHA has finished.
    """
    with tempfile.TemporaryDirectory() as store:
        asha, epochs = _tune(store, seed, "asha")
        grid, _ = _tune(store, seed, "none")
    score = asha[asha["selected"] & (asha["split"] == "holdout")]["value"].item()
    rank = 1 + (grid[grid["split"] == "holdout"]["value"] > score).sum()
    print(f"| {seed} | {epochs} | {_winner(asha)} | {rank} | {_winner(grid)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    print("| Seed | ASHA's epochs | Its rate | Holdout | Test | Rank in the grid | The grid's rate | Holdout | Test |")
    for seed in range(parser.parse_args().seeds):
        compare(seed)
