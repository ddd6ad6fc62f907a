"""Writes generated files into a folder without ever replacing or deleting the user's own files there.

A record in the folder holds a digest of each file that masksweep wrote. A file that is not in the record, or that has
been edited since, belongs to the user.
"""

import hashlib
import json
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from orchestrator.store.files import Files
from tasks.core.errors import InputError, some


def content_digest(data: bytes) -> str:
    """Return a digest of a file's contents that ignores line endings, which git and Overleaf may change."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


@dataclass
class FolderRecord:
    """The record of which files masksweep wrote into a folder, and for which sweep."""

    name: str
    """The name of the sweep, or the names of the sweeps that are compared."""
    stores: list[str] = field(default_factory=list)
    """Digests of the stores' locations, spelled in different ways. A match with any one means the same stores."""
    files: dict[str, list[str]] = field(default_factory=dict)
    """The digests that each file may have: one, or both the old and the new while the file is being replaced."""


@dataclass(frozen=True)
class SharedFolder:
    """A folder that holds both generated files and the user's own, with a record that tells them apart."""

    files: Files
    prefix: str
    """The folder's path in `files`, with a closing slash unless it is empty."""
    record_name: str

    def __str__(self) -> str:
        return f"{self.files}/{self.prefix}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        """Return the contents of a file in the folder, or None if there is no such file."""
        return self.files.read(self.prefix + name)

    def record(self) -> FolderRecord | None:
        """Return the folder's record of the files that masksweep wrote, or None if it is missing or damaged."""
        try:
            return TypeAdapter(FolderRecord).validate_json(self.read(self.record_name) or b"")
        except ValueError:
            return None

    def _digests(self, names: set[str]) -> dict[str, str]:
        """Return the digest of each named file that exists, ignoring any name that leads outside the folder."""
        found = {name: self.read(name) for name in sorted(names) if ".." not in name.split("/")}
        return {name: content_digest(data) for name, data in found.items() if data is not None}

    def _save(self, record: FolderRecord) -> None:
        self.files.write(self.prefix + self.record_name, json.dumps(vars(record), indent=1).encode())

    def update(self, before: FolderRecord, contents: dict[str, bytes], keep_the_rest: bool = False) -> None:
        """Write files into the folder, and delete the other files that the record `before` says masksweep wrote.

        With `keep_the_rest`, nothing is deleted. If a file of the user's would be replaced, `InputError` is raised
        before anything is written.
        """
        new = {name: [content_digest(data)] for name, data in contents.items()}
        present = self._digests(new.keys() | before.files.keys())
        ours = {name: [digest] for name, digest in present.items() if digest in before.files.get(name, ())}
        in_the_way = [name for name in new if name in present and name not in ours and [present[name]] != new[name]]
        if in_the_way:
            raise self._refusal(in_the_way, before)
        # Record both versions first, so that no file is mistaken for the user's if this is interrupted.
        old_or_new = {name: ours.get(name, []) + new.get(name, []) for name in ours | new}
        self._save(FolderRecord(before.name, before.stores, old_or_new))
        for name, data in contents.items():
            self.files.write(self.prefix + name, data)
        if not keep_the_rest:
            for name in ours.keys() - new.keys():
                self.files.delete(self.prefix + name)
        self._save(FolderRecord(before.name, before.stores, ours | new if keep_the_rest else new))

    def _refusal(self, in_the_way: list[str], before: FolderRecord) -> InputError:
        """Return the error that names the user's files which would have been replaced."""
        edited = [name for name in in_the_way if name in before.files]
        foreign = [name for name in in_the_way if name not in before.files]
        causes = []
        if edited:
            causes.append(f"{some(edited)} (edited since masksweep wrote it)")
        if foreign:
            causes.append(f"{some(foreign)} (not known to be from '{before.name}')")
        return InputError(
            f"nothing was written to {self}, since that would replace {' and '.join(causes)}. Move, rename or delete "
            "what is in the way, or choose another folder with -o."
        )
