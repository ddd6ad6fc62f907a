"""What a trial asks of the cluster. None of it bears on a step's id."""

from pydantic import ValidationError, field_validator

from orchestrator.sweep.document import Document
from tasks.core.settings import Positive, Rate, Settings


class Resources(Settings):
    replicas: Positive | None = None
    """Model replicas that share each cell. Default: one, or more when the cells would leave devices idle."""
    gpus_per_replica: Rate | None = None
    """1, 0, or a fraction, which gets that share of the card's memory. Default: 1 if the cluster has GPUs."""
    cpus_per_replica: Positive | None = None
    """Also the replica's thread count."""
    max_concurrent: Positive | None = None
    """The most cells at once."""
    checkpoint_seconds: Rate = 300
    """The time between a training's checkpoints, and so about the most that a crash can cost."""
    stall_seconds: Positive = 120
    """After this long without progress a cell is reported as stalled, and a team with a silent member restarts."""
    store_wait_seconds: Rate = 600
    """How long a run waits for a store that has stopped answering, before it gives up."""
    wait: bool = False
    """Wait for missing nodes even if the cluster is not seen to autoscale."""

    @field_validator("gpus_per_replica")
    @classmethod
    def _at_most_one(cls, gpus: float | None) -> float | None:
        if gpus is not None and (gpus > 1 or 0 < gpus < 0.01):
            raise ValueError("it must be 0, or from 0.01 to 1. A replica uses one GPU; raise replicas to use more.")
        return gpus


def resources_of(document: Document) -> Resources:
    """A sweep file's resources, ahead of planning. Wrong ones give the defaults, and planning then reports them."""
    try:
        return Resources.model_validate(document.root.plain().get("resources") or {})
    except ValidationError:
        return Resources()
