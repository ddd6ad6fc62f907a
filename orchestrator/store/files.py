"""Whole-file reads and atomic writes, on a local or shared disk or at any URI that pyarrow.fs opens."""

import hashlib
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pyarrow as pa
from pyarrow import fs

from orchestrator.console.redaction import redact
from tasks.core.cache import cache_folder
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of


class StoreError(InputError):
    """The store cannot be read or written."""


class StoreFull(StoreError):
    """Its disk or its quota is used up."""


def absolute(location: str) -> str:
    """A URI as it is, or a path that means the same in any folder."""
    if location.startswith("file://"):
        location = url2pathname(urlsplit(location).path)
    return location if re.match(r"\w+://", location) else os.path.abspath(os.path.expanduser(location))


class Files:
    def __init__(self, location: str) -> None:
        self.location = absolute(location)
        self.local = "://" not in self.location
        try:
            self.fs, root = (
                (fs.LocalFileSystem(), self.location) if self.local else fs.FileSystem.from_uri(self.location)
            )
        except (OSError, pa.ArrowException) as error:
            raise StoreError(f"cannot open the store {self}: {redact(error)}. Use a path, s3:// or gs://.") from None
        self.root = root.rstrip("/")

    def __str__(self) -> str:
        return self.location if self.local else redact(self.location).partition("?")[0].rstrip("/")

    @property
    def read_only(self) -> bool:
        return self.local and os.path.isdir(self.root) and not os.access(self.root, os.W_OK)

    def local_folder(self) -> Path:
        """For what cannot live on a remote or read-only store: MLflow's database, and logs."""
        if self.local and not self.read_only:
            return Path(self.root)
        return cache_folder() / "stores" / digest_of(str(self))[:16]

    def _trouble(self, action: str, name: str, error: OSError) -> StoreError:
        cause = os.strerror(error.errno) if error.errno else redact(error)
        full = "space" in cause or "quota" in cause
        kind, remedy = (StoreFull, "Free some space (masksweep prune may help)") if full else (StoreError, "Fix that")
        return kind(f"cannot {action} {self}/{name}: {cause}. {remedy}, then run the same command again.")

    def read(self, name: str) -> bytes | None:
        try:
            with self.fs.open_input_stream(f"{self.root}/{name}", compression=None) as file:
                return file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._trouble("read", name, error) from None

    def write(self, name: str, data: bytes) -> None:
        """Readers see the old content or the new, never a part."""
        path = f"{self.root}/{name}"
        temporary = f"{path}.{uuid.uuid4().hex}.tmp"
        try:
            if not self.local:  # an object appears only once its upload is whole
                with self.fs.open_output_stream(path, compression=None) as stream:
                    stream.write(data)
                return
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(temporary, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        except OSError as error:
            if self.local:
                with suppress(OSError):
                    os.unlink(temporary)
            raise self._trouble("write", name, error) from None

    def write_sealed(self, name: str, data: bytes) -> None:
        """For files that no manifest vouches for: the content, then its SHA-256."""
        self.write(name, data + hashlib.sha256(data).digest())

    def read_sealed(self, name: str) -> bytes | None:
        """A damaged file is deleted and raises `Damaged`."""
        if (data := self.read(name)) is None:
            return None
        if hashlib.sha256(memoryview(data)[:-32]).digest() != data[-32:]:
            self.delete(name)
            raise Damaged(f"{self}/{name} is damaged")
        return data[:-32]

    def entries(self, folder: str, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(f"{self.root}/{folder}", allow_not_found=True, recursive=recursive)
        try:
            return self.fs.get_file_info(selector)
        except OSError as error:
            raise self._trouble("list", folder, error) from None

    def names(self, folder: str) -> list[str]:
        """Of files and folders. On gs:// a plain listing shows no folders, so they are read off the files' paths."""
        start = len(f"{self.root}/{folder}".rstrip("/")) + 1
        entries = self.entries(folder, recursive=self.fs.type_name == "gcs")
        names = dict.fromkeys(
            entry.path[start:].split("/")[0] if not self.local else entry.base_name for entry in entries
        )
        return [name for name in names if name and not name.endswith(".tmp")]

    def is_file(self, name: str) -> bool:
        try:
            return self.fs.get_file_info(f"{self.root}/{name}").is_file
        except OSError as error:
            raise self._trouble("read", name, error) from None

    def delete(self, name: str) -> None:
        """A file or a folder, if it is there."""
        path = f"{self.root}/{name}"
        try:
            kind = self.fs.get_file_info(path).type
            if kind != fs.FileType.NotFound:
                (self.fs.delete_dir if kind == fs.FileType.Directory else self.fs.delete_file)(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise self._trouble("delete", name, error) from None


class Damaged(StoreError):
    """A file whose content is not what was written."""
