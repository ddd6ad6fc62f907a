"""A folder that the user may keep files in too. Only what the same sweep wrote there is replaced or deleted.

A record in the folder holds a digest of each file that was written. A file that is not in the record, or that has been
edited since, is the user's.
"""

import hashlib
import json
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from orchestrator.store.files import Files
from tasks.core.errors import InputError, some


def content_digest(data: bytes) -> str:
    """Line endings are ignored, since git and Overleaf change them."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


@dataclass
class Written:
    """The record of what was written into a folder."""

    name: str
    """Of the sweep, or of the sweeps that are compared."""
    stores: list[str] = field(default_factory=list)
    """Digests of where its results were read from. Any one of them identifies the place."""
    files: dict[str, list[str]] = field(default_factory=dict)
    """The digests that each file may have. It has two while it is being replaced."""


@dataclass(frozen=True)
class SharedFolder:
    files: Files
    prefix: str
    """The folder's path in `files`, with a closing slash unless it is empty."""
    record_name: str

    def __str__(self) -> str:
        return f"{self.files}/{self.prefix}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        return self.files.read(self.prefix + name)

    def record(self) -> Written | None:
        """None if there is none, or if it is damaged."""
        try:
            return TypeAdapter(Written).validate_json(self.read(self.record_name) or b"")
        except ValueError:
            return None

    def _digests(self, names: set[str]) -> dict[str, str]:
        """Of those of these files that exist inside the folder."""
        found = {name: self.read(name) for name in sorted(names) if ".." not in name.split("/")}
        return {name: content_digest(data) for name, data in found.items() if data is not None}

    def _save(self, record: Written) -> None:
        self.files.write(self.prefix + self.record_name, json.dumps(vars(record), indent=1).encode())

    def update(self, before: Written, contents: dict[str, bytes], keep_the_rest: bool = False) -> None:
        """Write these files, and delete the others of the record `before`.

        Raises `InputError`, with nothing written, if that would replace a file of the user's.
        """
        new = {name: [content_digest(data)] for name, data in contents.items()}
        present = self._digests(new.keys() | before.files.keys())
        ours = {name: [digest] for name, digest in present.items() if digest in before.files.get(name, ())}
        if theirs := [name for name in new if name in present and name not in ours and [present[name]] != new[name]]:
            raise self._refusal(theirs, before)
        either = {name: ours.get(name, []) + new.get(name, []) for name in ours | new}
        self._save(Written(before.name, before.stores, either))
        for name, data in contents.items():
            self.files.write(self.prefix + name, data)
        for name in () if keep_the_rest else ours.keys() - new.keys():
            self.files.delete(self.prefix + name)
        self._save(Written(before.name, before.stores, ours | new if keep_the_rest else new))

    def _refusal(self, theirs: list[str], before: Written) -> InputError:
        causes = []
        if edited := [name for name in theirs if name in before.files]:
            causes.append(f"{some(edited)} (edited since masksweep wrote it)")
        if foreign := [name for name in theirs if name not in before.files]:
            causes.append(f"{some(foreign)} (not known to be from '{before.name}')")
        return InputError(
            f"nothing was written to {self}, since that would replace {' and '.join(causes)}. Move, rename or delete "
            "what is in the way, or choose another folder with -o."
        )
