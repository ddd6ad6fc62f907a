"""Steps in the store. A step is done when its manifest exists; that is written last, and vouches for the rest."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NotRequired, TypedDict

import pyarrow as pa

from orchestrator.console.redaction import redact
from orchestrator.store import layout
from orchestrator.store.errors import Damaged, StoreError
from orchestrator.store.files import Files
from orchestrator.store.outages import Patience
from orchestrator.store.parquet import parquet_table
from orchestrator.store.provenance import Provenance
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of
from tasks.core.values import Identity, MetricValue

FORMAT = 1
HASHED_AT_ONCE = 64 << 20  # a larger file is checked by size when a run starts, and by content when it is read


class StoredFile(TypedDict):
    bytes: int
    sha256: str


class StepResult(TypedDict):
    seconds: float
    skipped: int
    """Images that could not be read."""
    search_passes: NotRequired[float]
    """Of a training."""
    metrics: NotRequired[list[MetricValue]]
    """Of an evaluation."""
    probe: NotRequired[list[float]]
    """Of a certification of a user's own code: the model's `probe_logits`."""


@dataclass(frozen=True)
class Manifest:
    id: str
    identity: Identity
    files: dict[str, StoredFile]
    weights: str | None
    """The SHA-256 of the trained weights that the step made or used."""
    result: StepResult
    provenance: Provenance


class Store:
    """The finished steps at one path or URI.

    Args:
        location: A path, or a URI such as s3://bucket/prefix.
        patience: How long to wait when the store fails. The default suits a command that only reads.
        must_exist: Whether a run has created the store, so that it can only be away and never absent.
    """

    def __init__(self, location: str, patience: Patience | None = None, must_exist: bool = False) -> None:
        self.files = Files(location, patience, is_store=must_exist)
        marker = self.files.read(layout.MARKER)
        try:
            version = json.loads(marker or b"{}").get("format")
        except (ValueError, AttributeError):
            version = None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"the store {self} has format {version}, and this masksweep reads {FORMAT}. Upgrade it.")
        self.exists = version is not None
        self.files.is_store |= self.exists

    def __str__(self) -> str:
        return str(self.files)

    def create(self) -> None:
        if not self.exists:
            self.files.write(layout.MARKER, json.dumps({"format": FORMAT}).encode())
            self.exists = self.files.is_store = True

    def sweep_names(self) -> list[str]:
        return sorted(name for name in self.files.names(layout.SWEEPS) if self.files.is_file(layout.sweep_map(name)))

    def manifest(self, step: str) -> Manifest | None:
        """None if the step is not done, or its manifest fails its own checksum."""
        data = self.files.read(layout.step_file(step))
        try:
            saved = json.loads(data or b"null")
            return Manifest(**saved) if saved.pop("checksum") == digest_of(saved) and saved["id"] == step else None
        except (ValueError, AttributeError, KeyError, TypeError):
            return None

    def manifests(self, steps: set[str]) -> dict[str, Manifest]:
        present = list(steps.intersection(self.files.names(layout.STEPS)) if len(steps) > 64 else steps)
        with ThreadPoolExecutor(32) as pool:
            return {m.id: m for m in (map if self.files.local else pool.map)(self.manifest, present) if m}

    def commit(
        self,
        identity: Identity,
        files: dict[str, bytes],
        result: StepResult,
        provenance: Provenance,
        weights: str | None = None,
    ) -> Manifest:
        """A finished step stays as it is: whoever comes second, after a freeze say, gets the first's manifest."""
        step = digest_of(identity)
        listed: dict[str, StoredFile] = {
            name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
        }
        made = Manifest(
            step,
            identity,
            listed,
            listed[layout.WEIGHTS]["sha256"] if layout.WEIGHTS in files else weights,
            result,
            provenance,
        )
        saved = json.loads(json.dumps(vars(made)))
        signed = json.dumps(saved | {"checksum": digest_of(saved)}, indent=1).encode()
        standing = partial(self._standing, made, trains=layout.WEIGHTS in files)
        for name, data in (files | {layout.MANIFEST: signed}).items():
            if not self.files.write(layout.step_file(step, name), data, unless=standing):
                made = standing() or made
                break
        with suppress(StoreError):  # the step is done, and nothing reads what a finished step has left behind
            self.files.delete(layout.work_folder(step))
            self.files.delete(layout.failure_folder(step))
        return made

    def _standing(self, made: Manifest, trains: bool) -> Manifest | None:
        """The manifest that must not be replaced. An evaluation gives way only to one of the training's weights."""
        there = self.manifest(made.id)
        if there is None or trains or there.weights == made.weights:
            return there
        training = self.manifest(made.identity["model"]["training"])
        return None if training and training.weights == made.weights else there

    def read(self, manifest: Manifest, name: str) -> bytes:
        """A step's file. If it is damaged the step is no longer done, so that the next run redoes it."""
        data = self.files.read(layout.step_file(manifest.id, name))
        if data is None or hashlib.sha256(data).hexdigest() != manifest.files[name]["sha256"]:
            if self.manifest(manifest.id) == manifest:
                self.files.delete(layout.step_file(manifest.id))
            raise Damaged(
                f"{self}/{layout.step_file(manifest.id, name)} is damaged or missing. masksweep run redoes its step."
            )
        return data

    def table(self, manifest: Manifest, name: str) -> pa.Table:
        return parquet_table(self.read(manifest, name))

    def verify(self, steps: Iterable[str]) -> list[str]:
        """Take damaged steps off the done list, and say what was wrong with each."""

        def check(step: str) -> str | None:
            sizes = {entry.base_name: entry.size for entry in self.files.entries(layout.step_folder(step))}
            if (manifest := self.manifest(step)) is None:
                return (
                    f"{self}/{layout.step_file(step)} is damaged. Its step is redone."
                    if layout.MANIFEST in sizes
                    else None
                )
            try:
                for name, file in manifest.files.items():
                    if file["bytes"] <= HASHED_AT_ONCE or sizes.get(name) != file["bytes"]:
                        self.read(manifest, name)
            except Damaged as error:
                return str(error)
            return None

        with ThreadPoolExecutor(1 if self.files.local else 32) as pool:
            return [
                problem
                for problem in pool.map(check, set(steps).intersection(self.files.names(layout.STEPS)))
                if problem
            ]

    def forget(self, step: str) -> None:
        for name in (
            layout.step_file(step),
            layout.step_folder(step),
            layout.work_folder(step),
            layout.failure_folder(step),
        ):
            self.files.delete(name)

    def fail(self, step: str, cause: str, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            self.files.write(layout.failure_file(step, name), data)
        where = f" (see {self}/{layout.failure_folder(step)})" if files else ""
        self.files.write(layout.failure_file(step), f"{redact(cause)}{where}".encode(errors="replace"))

    def failure(self, step: str) -> str | None:
        cause = self.files.read(layout.failure_file(step))
        return None if cause is None else cause.decode(errors="replace")
