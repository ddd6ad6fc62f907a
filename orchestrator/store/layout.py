"""Every path in a store, from its root. This is format 1, which docs/store.md describes."""

import uuid

MARKER = "masksweep-store.json"
STEPS, WORK, FAILURES, CLAIMS, SWEEPS = "steps", "work", "failures", "claims", "sweeps"
INDEXES, SHARED, SEEN = "indexes", "shared", "seen"

# In a step's folder. An evaluation adds files of its own.
MANIFEST = "manifest.json"
WEIGHTS, CURVES, PICKS, PICKS_PICTURE = "model.safetensors", "curves.parquet", "picks.npz", "picks.png"
ROWS, SCORES = "rows.parquet", "scores.parquet"

# In the store's local folder, which is its root unless that is remote or read-only.
MLFLOW_DATABASE, MLFLOW_LOCK, MLFLOW_ARTIFACTS = "mlflow.db", "mlflow.lock", "mlartifacts"
REPORT_PAGE = "index.html"

# In a folder from save-model: the hashes of all that its weights were trained on, in the format of `seen`.
TRAINED_ON = "trained_on.parquet"


def step_folder(step: str) -> str:
    return f"{STEPS}/{step}"


def step_file(step: str, name: str = MANIFEST) -> str:
    return f"{step_folder(step)}/{name}"


def work_folder(step: str) -> str:
    return f"{WORK}/{step}"


def checkpoint(step: str) -> str:
    return f"{work_folder(step)}/checkpoint"


def chunk_folder(step: str, weights: str | None) -> str:
    """Chunks are filed under their weights, so that those of an earlier training are never mixed in."""
    return f"{work_folder(step)}/{weights or 'given'}"


def chunk(step: str, weights: str | None, number: int) -> str:
    return f"{chunk_folder(step, weights)}/{number}"


def prepared(step: str, weights: str | None) -> str:
    return f"{chunk_folder(step, weights)}/prepared"


def failure_folder(step: str) -> str:
    return f"{FAILURES}/{step}"


def failure_file(step: str, name: str = "cause.txt") -> str:
    return f"{failure_folder(step)}/{name}"


def suspect_mark(step: str) -> str:
    """Says that no chunk of the step may be kept, whoever is still writing any."""
    return failure_file(step, "suspect")


def claim(token: str) -> str:
    return f"{CLAIMS}/{token}.json"


def stall(token: str) -> str:
    return f"{CLAIMS}/{token}.stall"


def new_probe() -> str:
    """For a file that tests the store, and is deleted at once."""
    return f"{CLAIMS}/{uuid.uuid4().hex}.tmp"


def index(fingerprint: str) -> str:
    return f"{INDEXES}/{fingerprint}"


def seen(fingerprint: str) -> str:
    """The hashes of a training's images, which models that go on from it must not be evaluated on."""
    return f"{SEEN}/{fingerprint}"


def shared_arrays(key: str) -> str:
    return f"{SHARED}/{key}"


def sweep_map(sweep: str) -> str:
    return f"{SWEEPS}/{sweep}/sweep.json"


def results_file(sweep: str) -> str:
    return f"{SWEEPS}/{sweep}/results.parquet"


def ray_log(sweep: str) -> str:
    return f"{SWEEPS}/{sweep}/ray.log"


def report_folder(sweep: str) -> str:
    return f"{SWEEPS}/{sweep}/report"


def report_page(sweep: str) -> str:
    return f"{report_folder(sweep)}/{REPORT_PAGE}"


def comparison_folder(name: str) -> str:
    return f"comparisons/{name}"


def search_log(sweep: str, key: str) -> str:
    return f"{SWEEPS}/{sweep}/search/{key}.json"


def kept_folder(sweep: str) -> str:
    return f"{SWEEPS}/{sweep}/kept"


def kept_file(sweep: str, key: str) -> str:
    return f"{kept_folder(sweep)}/{key}.json"
