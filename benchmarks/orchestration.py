"""Benchmarks of orchestration with Ray: what a second replica gains, and what one more cell costs."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.common import ROOT, SHARED, spread, timed

TINY = {"patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 1}
TRIVIAL: dict[str, Any] = {
    "datasets": [{"name": "digits", "limit": 4}],
    "models": [{"name": "tiny", "arch": "vit_tiny_patch16_224", "weights": "random", "image_size": 16, "args": TINY}],
    "evaluations": [{"kind": "certify", "masks": 1}],
}


def run(sweep: dict[str, Any]) -> tuple[float, pd.DataFrame]:
    """Run a sweep with the command line in a new store, and return the seconds that it took and its results."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bench.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-m", "orchestrator", "run", f"{folder}/bench.yaml", "--store", folder]
        seconds = timed(lambda: subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL))
        return seconds, pd.read_parquet(f"{folder}/sweeps/bench/results.parquet")


def replicas(rounds: int) -> None:
    """Print how much faster a model trains on two one-thread replicas than on one."""

    def training_seconds(count: int) -> float:
        sweep = {
            "datasets": [
                {"name": "cifar10", "path": str(SHARED / "data/cifar10-6k"), "limit": {"train": 256, "eval": 4}}
            ],
            "models": [{"name": "resnet18.a1_in1k", "image_size": 64}],
            "strategies": ["greedy"],
            "patch": "10px",
            "train": {"epochs": 1},
            "evaluations": [{"kind": "certify", "masks": 1}],
            "resources": {"replicas": count, "cpus_per_replica": 1, "gpus_per_replica": 0},
        }
        return float(run(sweep)[1]["training_seconds"].iloc[0])

    ratios = [training_seconds(1) / training_seconds(2) for _ in range(rounds)]
    print(f"greedy training, 2 one-thread replicas against 1: {spread(ratios)}", flush=True)


def cells() -> None:
    """Print the seconds that one more trivial cell adds to a sweep whose cells run one at a time."""

    def seconds(count: int) -> float:
        return run(TRIVIAL | {"seeds": list(range(count)), "resources": {"replicas": 1, "max_concurrent": 1}})[0]

    single = seconds(1)
    many = seconds(101)
    per_cell = (many - single) / 100
    print(f"one more trivial cell, one at a time: {per_cell:.2f} s (1 cell {single:.0f} s, 101 cells {many:.0f} s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    replicas(parser.parse_args().rounds)
    cells()
