"""Steps in the store. A step is done when its manifest exists; that is written last, and vouches for the rest."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.redaction import redact
from orchestrator.store.files import Damaged, Files, StoreError
from tasks.cache import digest_of

FORMAT = 1
MARKER = "masksweep-store.json"
WEIGHTS = "model.safetensors"
HASHED_AT_ONCE = 64 << 20  # a larger file is checked by size when a run starts, and by content when it is read


@dataclass(frozen=True)
class Manifest:
    id: str
    identity: dict[str, Any]
    files: dict[str, dict[str, Any]]
    weights: str | None
    """The SHA-256 of the trained weights that the step made or used."""
    result: dict[str, Any]
    provenance: dict[str, Any]


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def parquet_table(data: bytes) -> pa.Table:
    return pq.read_table(pa.BufferReader(data), use_threads=False)


class Store:
    def __init__(self, location: str) -> None:
        self.files = Files(location)
        try:
            version = json.loads(self.files.read(MARKER) or b"{}").get("format")
        except (ValueError, AttributeError):
            version = None
        if isinstance(version, int) and version > FORMAT:
            raise StoreError(f"the store {self} has format {version}, and this masksweep reads {FORMAT}. Upgrade it.")
        self.exists = version is not None

    def __str__(self) -> str:
        return str(self.files)

    def create(self) -> None:
        if not self.exists:
            self.files.write(MARKER, json.dumps({"format": FORMAT}).encode())
            self.exists = True

    def sweep_names(self) -> list[str]:
        return sorted(name for name in self.files.names("sweeps") if self.files.is_file(f"sweeps/{name}/sweep.json"))

    def manifest(self, step: str) -> Manifest | None:
        """None if the step is not done, or its manifest fails its own checksum."""
        try:
            saved = json.loads(self.files.read(f"steps/{step}/manifest.json") or b"null")
            return Manifest(**saved) if saved.pop("checksum") == digest_of(saved) and saved["id"] == step else None
        except (ValueError, AttributeError, KeyError, TypeError):
            return None

    def manifests(self, steps: set[str]) -> dict[str, Manifest]:
        present = list(steps.intersection(self.files.names("steps")) if len(steps) > 64 else steps)
        with ThreadPoolExecutor(32) as pool:
            return {m.id: m for m in (map if self.files.local else pool.map)(self.manifest, present) if m}

    def commit(
        self,
        identity: dict[str, Any],
        files: dict[str, bytes],
        result: dict[str, Any],
        provenance: dict[str, Any],
        weights: str | None = None,
    ) -> Manifest:
        """A finished step stays as it is: whoever comes second, after a freeze say, gets the first's manifest."""
        step = digest_of(identity)
        listed: dict[str, Any] = {
            name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
        }
        made = Manifest(
            step, identity, listed, listed[WEIGHTS]["sha256"] if WEIGHTS in files else weights, result, provenance
        )
        saved = json.loads(json.dumps(vars(made)))
        signed = json.dumps(saved | {"checksum": digest_of(saved)}, indent=1).encode()
        for name, data in (files | {"manifest.json": signed}).items():
            if standing := self._standing(made, trains=WEIGHTS in files):
                made = standing
                break
            self.files.write(f"steps/{step}/{name}", data)
        self.files.delete(f"work/{step}")
        self.files.delete(f"failures/{step}")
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
        data = self.files.read(f"steps/{manifest.id}/{name}")
        if data is None or hashlib.sha256(data).hexdigest() != manifest.files[name]["sha256"]:
            if self.manifest(manifest.id) == manifest:
                self.files.delete(f"steps/{manifest.id}/manifest.json")
            raise Damaged(f"{self}/steps/{manifest.id}/{name} is damaged or missing. masksweep run redoes its step.")
        return data

    def table(self, manifest: Manifest, name: str) -> pa.Table:
        return parquet_table(self.read(manifest, name))

    def verify(self, steps: Iterable[str]) -> list[str]:
        """Take damaged steps off the done list, and say what was wrong with each."""

        def check(step: str) -> str | None:
            sizes = {entry.base_name: entry.size for entry in self.files.entries(f"steps/{step}")}
            if (manifest := self.manifest(step)) is None:
                return (
                    f"{self}/steps/{step}/manifest.json is damaged. Its step is redone."
                    if "manifest.json" in sizes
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
                problem for problem in pool.map(check, set(steps).intersection(self.files.names("steps"))) if problem
            ]

    def forget(self, step: str) -> None:
        for name in (f"steps/{step}/manifest.json", f"steps/{step}", f"work/{step}", f"failures/{step}"):
            self.files.delete(name)

    def fail(self, step: str, cause: str, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            self.files.write(f"failures/{step}/{name}", data)
        where = f" (see {self}/failures/{step})" if files else ""
        self.files.write(f"failures/{step}/cause.txt", f"{redact(cause)}{where}".encode(errors="replace"))

    def failure(self, step: str) -> str | None:
        cause = self.files.read(f"failures/{step}/cause.txt")
        return None if cause is None else cause.decode(errors="replace")
