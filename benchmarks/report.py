"""A benchmark of `masksweep report` on a grid of 300 training settings, against `python -c "import timm"`."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.common import spread
from benchmarks.orchestration import TRIVIAL
from benchmarks.startup import seconds_of, seconds_of_run

GRID = TRIVIAL | {
    "datasets": [{"name": "digits", "limit": {"train": 16, "eval": 100}}],
    "strategies": ["plain", "cutout", "rand"],
    "patch": "2px",
    "train": {
        "epochs": 2,
        "lr": [round(1e-4 * 1.5**step, 5) for step in range(20)],
        "weight_decay": [0, 0.01, 0.02, 0.05, 0.1],
    },
    "evaluations": [{"kind": "certify", "masks": [2, 3]}],
}


def measure(folder: str, rounds: int) -> None:
    """Run the 300-setting sweep in a folder, and print how long its report takes, including the copy to MLflow."""
    seconds_of_run(folder, json.dumps(GRID))
    times = []
    imports = []
    for _ in range(rounds):
        imports.append(seconds_of("-c", "import timm"))
        times.append(seconds_of("-m", "orchestrator", "report", "bench", "--store", f"{folder}/results"))
    heights = [Image.open(path).height for path in Path(folder).glob("results/sweeps/bench/report/figures/*.png")]
    ratios = [seconds / importing for seconds, importing in zip(times, imports, strict=True)]
    print(
        f"{statistics.median(times):.0f} s, {spread(ratios)} the time of importing timm; "
        f"{len(heights)} figures, the tallest {max(heights):,} px"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", metavar="FOLDER", help="keep the store here, so that the sweep runs only once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(str(Path(options.keep or scratch).absolute()), options.rounds)
