"""The `resources:` section of a sweep file, which says how the run uses CPUs and GPUs."""

from pydantic import ValidationError, field_validator

from orchestrator.sweep.document import Document
from tasks.core.settings import Positive, Rate, Settings


class Resources(Settings):
    """The CPUs, GPUs and time limits of a run. Changing them never causes a finished step to run again."""

    replicas: Positive | None = None
    """The number of model copies that share each cell's work. Default: one, or more if devices would be idle."""
    gpus_per_replica: Rate | None = None
    """1 for a whole GPU, 0 for none, or a fraction for that share of a GPU's memory. Default: 1 if there are GPUs."""
    cpus_per_replica: Positive | None = None
    """The number of CPUs, and of threads, that each replica gets."""
    max_concurrent: Positive | None = None
    """The maximum number of cells that run at once."""
    checkpoint_seconds: Rate = 300
    """The time between training checkpoints, which is about the most work that a crash can lose."""
    stall_seconds: Positive = 120
    """The time without progress before a cell is reported as stalled, or restarted if a replica is not answering."""
    store_wait_seconds: Rate = 600
    """How long a run waits for a store that has stopped answering, before it gives up."""
    wait: bool = False
    """Whether to wait for missing nodes even if the cluster does not appear to autoscale."""

    @field_validator("gpus_per_replica")
    @classmethod
    def _at_most_one(cls, gpus: float | None) -> float | None:
        if gpus is not None and (gpus > 1 or 0 < gpus < 0.01):
            raise ValueError("it must be 0, or from 0.01 to 1. A replica uses one GPU; raise replicas to use more.")
        return gpus


def resources_of(document: Document) -> Resources:
    """Return a sweep file's `resources:` settings without validating the rest of the file.

    Invalid settings give the defaults here, and are reported later, when the sweep is planned.
    """
    try:
        return Resources.model_validate(document.root.plain().get("resources") or {})
    except ValidationError:
        return Resources()
