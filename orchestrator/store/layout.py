"""The path of every file and folder in a store, relative to its root. This is format 1 of docs/store.md."""

import uuid

# At the root.
MARKER = "masksweep-store.json"
STEPS = "steps"
WORK = "work"
FAILURES = "failures"
CLAIMS = "claims"
SWEEPS = "sweeps"
INDEXES = "indexes"
SHARED = "shared"
SEEN = "seen"
UNSOUND = "unsound"

# In a step's folder. An evaluation adds files of its own.
MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
CURVES = "curves.parquet"
PICKS = "picks.npz"
PICKS_PICTURE = "picks.png"
ROWS = "rows.parquet"
SCORES = "scores.parquet"

# In the store's local folder, which is its root unless that is remote or read-only.
MLFLOW_DATABASE = "mlflow.db"
MLFLOW_LOCK = "mlflow.lock"
MLFLOW_ARTIFACTS = "mlartifacts"
REPORT_PAGE = "index.html"

# In a folder from save-model: the hashes of all images that the weights were trained on, like a file in seen/.
TRAINED_ON = "trained_on.parquet"


def step_folder(step: str) -> str:
    """Return the folder that holds the files of a finished training or evaluation."""
    return f"{STEPS}/{step}"


def step_file(step: str, name: str = MANIFEST) -> str:
    """Return the path of a file of a finished training or evaluation, by default the manifest that lists the rest."""
    return f"{step_folder(step)}/{name}"


def work_folder(step: str) -> str:
    """Return the folder for a training's checkpoint or an evaluation's partial results, deleted when it finishes."""
    return f"{WORK}/{step}"


def checkpoint(step: str) -> str:
    """Return the path of an unfinished training's checkpoint."""
    return f"{work_folder(step)}/checkpoint"


def chunk_folder(step: str, weights: str | None) -> str:
    """Return the folder for the chunks (slices of the images) that an unfinished evaluation has completed.

    The folder is named by the digest of the trained weights, so that chunks of an earlier training are never mixed in.
    """
    return f"{work_folder(step)}/{weights or 'given'}"


def chunk(step: str, weights: str | None, number: int) -> str:
    """Return the path of the saved results for one slice of an unfinished evaluation's images."""
    return f"{chunk_folder(step, weights)}/{number}"


def prepared(step: str, weights: str | None) -> str:
    """Return the path of the arrays that an unfinished evaluation computed once, before its first image."""
    return f"{chunk_folder(step, weights)}/prepared"


def unsound_rule(digest: str) -> str:
    """Return the path of the file which says how an attack broke the plug-in defence whose code has this digest."""
    return f"{UNSOUND}/{digest}"


def failure_folder(step: str) -> str:
    """Return the folder that holds the cause and the evidence of a failed training or evaluation."""
    return f"{FAILURES}/{step}"


def failure_file(step: str, name: str = "cause.txt") -> str:
    """Return the path of a file about a failed training or evaluation, by default the one that states the cause."""
    return f"{failure_folder(step)}/{name}"


def suspect_mark(step: str) -> str:
    """Return the path of the file that marks an evaluation's partial results as unsafe to reuse.

    It is written when a fast path is found to disagree with the plain computation.
    """
    return failure_file(step, "suspect")


def claim(token: str) -> str:
    """Return the path of the lock file by which a process reserves some work."""
    return f"{CLAIMS}/{token}.json"


def stall(token: str) -> str:
    """Return the path of the file in which a lock's holder says why it is making no progress."""
    return f"{CLAIMS}/{token}.stall"


def new_probe() -> str:
    """Return a unique path for a file that tests whether the store is writable, and is deleted at once."""
    return f"{CLAIMS}/{uuid.uuid4().hex}.tmp"


def index(fingerprint: str) -> str:
    """Return the path of the cached list of a dataset's images and labels."""
    return f"{INDEXES}/{fingerprint}"


def seen(fingerprint: str) -> str:
    """Return the path of the file that holds the hashes of a set of training images.

    The hashes are used to keep those images out of the evaluations of any model that was trained on them.
    """
    return f"{SEEN}/{fingerprint}"


def shared_arrays(key: str) -> str:
    """Return the path of cached arrays that several evaluations use, such as saliency maps."""
    return f"{SHARED}/{key}"


def sweep_map(sweep: str) -> str:
    """Return the path of the record of a sweep's latest run: its cells, and their trainings' and evaluations' ids."""
    return f"{SWEEPS}/{sweep}/sweep.json"


def results_file(sweep: str) -> str:
    """Return the path of a sweep's results table."""
    return f"{SWEEPS}/{sweep}/results.parquet"


def ray_log(sweep: str) -> str:
    """Return the path of the file that collects Ray's output while a sweep runs."""
    return f"{SWEEPS}/{sweep}/ray.log"


def report_folder(sweep: str) -> str:
    """Return the default folder of a sweep's report."""
    return f"{SWEEPS}/{sweep}/report"


def report_page(sweep: str) -> str:
    """Return the path of the HTML page of a sweep's report."""
    return f"{report_folder(sweep)}/{REPORT_PAGE}"


def comparison_folder(name: str) -> str:
    """Return the default folder of a report that compares several sweeps."""
    return f"comparisons/{name}"


def study_log(sweep: str, key: str) -> str:
    """Return the path of the log of a tuning study's sampled hyperparameters, scores and early stops."""
    return f"{SWEEPS}/{sweep}/search/{key}.json"


def kept_folder(sweep: str) -> str:
    """Return the folder of a sweep's lists of the cells that `prune` must keep."""
    return f"{SWEEPS}/{sweep}/kept"


def kept_file(sweep: str, key: str) -> str:
    """Return the path of one sweep file's list of the cells that `prune` must keep."""
    return f"{kept_folder(sweep)}/{key}.json"
