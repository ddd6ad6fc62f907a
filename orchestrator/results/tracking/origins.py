"""Where a cell's results come from, in MLflow's terms: its data sets, its source, its user and its device."""

import json
from typing import TYPE_CHECKING

from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import SweepMap

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput

DIGEST_LENGTH = 32  # MLflow takes no whole SHA-256


def source_tags(sweep: SweepMap) -> dict[str, str]:
    source = sweep.source
    tags = {"mlflow.source.type": "LOCAL", "mlflow.source.name": source.origin if source else sweep.name}
    return tags | ({"mlflow.user": source.user} if source and source.user else {})


def _fingerprints(state: CellState) -> dict[str, str]:
    """Of the images for training and for evaluation, as its finished steps have them."""
    return {
        "training" if step == state.record.training else "eval": manifest.identity["data"]
        for step, manifest in state.manifests.items()
    }


def provenance_tags(state: CellState) -> dict[str, str]:
    tags = {f"masksweep.{role}_fingerprint": fingerprint for role, fingerprint in _fingerprints(state).items()}
    if made := [manifest.provenance for manifest in state.manifests.values()]:
        tags["masksweep.device"] = ", ".join(sorted({provenance["device"] for provenance in made}))
        releases = {provenance["commit"] or provenance["versions"]["masksweep"] for provenance in made}
        tags["masksweep.version"] = ", ".join(sorted(releases))
    return tags


def datasets(state: CellState) -> list["DatasetInput"]:
    from mlflow.entities import Dataset, DatasetInput, InputTag

    found = []
    for role, fingerprint in _fingerprints(state).items():
        split = state.record.facts.get("split") if role == "eval" else None
        facts = {"fingerprint": fingerprint} | ({"split": split} if split else {})
        name, digest = state.record.names["dataset"], fingerprint[:DIGEST_LENGTH]
        dataset = Dataset(name, digest, "code", json.dumps({"tags": facts}), profile=json.dumps(facts))
        tags = {"mlflow.data.context": role} | facts
        found.append(DatasetInput(dataset, [InputTag(*tag) for tag in tags.items()]))
    return found
