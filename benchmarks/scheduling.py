"""A benchmark of work sharing: how little four GPUs idle over seven short cells and one long evaluation.

It also counts the chunks that are repeated when a replica that shares the long evaluation is killed. The GPUs are
only Ray's count, and the evaluations sleep, so this measures the scheduling and nothing else.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.common import ROOT
from benchmarks.orchestration import TRIVIAL

GPUS = 4
SHORT_CELLS = 7
SHORT_IMAGES = 32
LONG_IMAGES = 360
SECONDS_PER_IMAGE = 0.25
# A sitecustomize.py that makes each replica compute on the CPU when Ray gives it a GPU.
_GPUS_ARE_CPUS = """
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "tasks.core.devices":
            spec = PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            def load_and_patch(module):
                load(module)
                module.take_gpu = lambda *args: module.torch.device("cpu")
            spec.loader.exec_module = load_and_patch
            return spec

sys.meta_path.insert(0, Finder())
"""


def sleeping_sweep(
    log: Path, short_cells: int, short_images: int, long_images: int, seconds: float
) -> dict[str, object]:
    """Return a sweep of several short cells and one long one, whose evaluations sleep for `seconds` per image."""
    sizes = {"short": short_images, "long": long_images}
    return TRIVIAL | {
        "datasets": [{"name": name, "kind": "digits", "limit": images} for name, images in sizes.items()],
        "seeds": list(range(short_cells + 1)),
        "exclude": [{"dataset": "short", "seed": 0}, {"dataset": "long", "seed": list(range(1, short_cells + 1))}],
        "plugins": [str(ROOT / "benchmarks/sleepers.py")],
        "evaluations": [{"kind": "sleep", "seconds": seconds, "log": str(log)}],
    }


def chunks_begun(log: Path) -> pd.DataFrame:
    """Read the sleeping evaluation's log into a table of the chunks that were started, in order.

    The long evaluation's rows have seed 0.
    """
    lines = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
    frame = pd.DataFrame(lines, columns=["process", "seed", "images", "first", "start", "end"])
    return frame.astype({"process": int, "seed": int, "start": float, "end": float})


def first_helper(log: Path) -> int | None:
    """Return the id of the second process to take a chunk of the long evaluation, or None if there is none yet."""
    processes = chunks_begun(log).query("seed == 0")["process"].unique()
    return int(processes[1]) if len(processes) > 1 else None


def _run(kill_a_helper: bool) -> pd.DataFrame:
    """Run the sleeping sweep on four logical GPUs and return its chunks, optionally killing a work-sharing replica."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log = folder / "chunks"
        sweep = sleeping_sweep(log, SHORT_CELLS, SHORT_IMAGES, LONG_IMAGES, SECONDS_PER_IMAGE)
        (folder / "bench.yaml").write_text(json.dumps(sweep))
        (folder / "sitecustomize.py").write_text(_GPUS_ARE_CPUS)
        logical = {"RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": GPUS, "CPU": GPUS}), "PYTHONPATH": name}
        command = [sys.executable, "-m", "orchestrator", "run", f"{name}/bench.yaml", "--store", name]
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | logical, stdout=subprocess.DEVNULL) as launcher:
            while kill_a_helper and launcher.poll() is None:
                time.sleep(1)
                helper = first_helper(log)
                if helper is not None:
                    os.kill(helper, signal.SIGKILL)
                    break
        if launcher.returncode:
            raise SystemExit("the sweep failed")
        return chunks_begun(log)


def main() -> None:
    """Run the scheduling benchmark, and print its time against the ideal and the cost of a killed replica."""
    work = (SHORT_CELLS * SHORT_IMAGES + LONG_IMAGES) * SECONDS_PER_IMAGE
    chunks = _run(kill_a_helper=False)
    seconds = chunks["end"].max() - chunks["start"].min()
    print(f"{work:.0f} s of work on {chunks['process'].nunique()} replicas, first chunk to last: {seconds:.1f} s")
    print(f"against a quarter of the work: {seconds / (work / GPUS):.2f}x", flush=True)
    print(f"the long evaluation alone, without helpers: {LONG_IMAGES * SECONDS_PER_IMAGE / (work / GPUS):.2f}x")
    print(f"chunks done twice when a helper is killed: {len(_run(kill_a_helper=True)) - len(chunks)}")


if __name__ == "__main__":
    main()
