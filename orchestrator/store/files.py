"""Whole-file reads and atomic writes, on a local or shared disk or at any URI that pyarrow.fs opens.

A file counts as absent only when the file system says "not found" and the store itself is still there. Every other
failure is retried or raised as a `StoreError`.
"""

import hashlib
import math
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pyarrow as pa
from pyarrow import fs

from orchestrator.console.redaction import redact
from orchestrator.store import layout
from orchestrator.store.errors import Damaged, StoreAway, StoreError, store_error
from orchestrator.store.outages import Patience
from tasks.core.cache import cache_folder
from tasks.core.downloads import filesystem_at
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of

T = TypeVar("T")
SEAL_BYTES = 32  # the length of the SHA-256 that ends a sealed file


def absolute(location: str) -> str:
    """Make a store's path absolute, so that it means the same in any working folder. A remote URI is unchanged."""
    if location.startswith("file://"):
        location = url2pathname(urlsplit(location).path)
    return location if re.match(r"\w+://", location) else os.path.abspath(os.path.expanduser(location))


class Files:
    """Reads, writes and lists the files under one folder or URI, by their relative names.

    Args:
        location: A path, or a URI such as s3://bucket/prefix.
        patience: How long to wait when an operation fails in a way that may be temporary.
        is_store: Whether a store is known to be there. If its marker file then goes missing, as it does when a
            mount is lost, the store counts as unavailable and not as empty.
    """

    def __init__(self, location: str, patience: Patience | None = None, is_store: bool = False) -> None:
        self.location = absolute(location)
        self.local = "://" not in self.location
        self.patience = patience or Patience()
        self.is_store = is_store
        self.claim: str | None = None
        """The file of the claim under which this process writes. After an outage, that file must still exist."""
        if self.local:
            self.fs = fs.LocalFileSystem()
            root = self.location
        else:
            self.fs, root = self.patience.call(lambda: self._once(f"open the store {self}", self._connect))
        self.root = root.rstrip("/")

    def _connect(self) -> tuple[fs.FileSystem, str]:
        try:
            return filesystem_at(self.location)
        except pa.ArrowException as error:
            raise InputError(f"cannot open the store {self}: {redact(error)}. Use a path, s3:// or gs://.") from None

    def __str__(self) -> str:
        return self.location if self.local else redact(self.location).partition("?")[0].rstrip("/")

    @property
    def read_only(self) -> bool:
        """Whether the location is a local folder that this process may not write to."""
        return self.local and os.path.isdir(self.root) and not os.access(self.root, os.W_OK)

    def local_folder(self) -> Path:
        """Return a writable local folder for MLflow's database and for logs.

        That is the store's own folder, or one in the cache if the store is remote or read-only.
        """
        if self.local and not self.read_only:
            return Path(self.root)
        return cache_folder() / "stores" / digest_of(str(self))[:16]

    # Waiting out failures

    def _once(self, doing: str, operation: Callable[..., T], *arguments: object) -> T:
        """Call a file system operation once, and raise its failure as a `StoreError`."""
        try:
            return operation(*arguments)
        except (OSError, pa.ArrowException) as error:  # Arrow makes a ValueError of some of GCS's answers
            raise store_error(error, doing, self.local, has_answered=self.is_store) from None

    def _require_store(self) -> None:
        """Raise `StoreAway` if the marker file that identifies the store cannot be seen."""
        if not self.is_store:
            return
        marker = f"{self.root}/{layout.MARKER}"
        if not self.local:
            self._once(f"reach the store {self}", self.fs.get_file_info, marker)
            return
        try:
            os.stat(marker)
        except OSError as error:
            raise StoreAway(f"cannot reach the store {self}: {error.strerror}") from None

    def wait_until_there(self) -> None:
        """Wait until the store is reachable again, if its mount or server has gone away.

        Call this before using a library that creates missing folders, or it would write beneath a lost mount.
        """
        self.patience.call(self._require_store)

    def outlast(self, work: Callable[[], T]) -> T:
        """Call `work` once the store is available, and call it again if the store went away in the meantime.

        This also protects work that opens the store's files by their paths, such as loading an earlier sweep's weights.
        """

        def attempt() -> T:
            self._require_store()
            try:
                result = work()
            except Exception:
                self._require_store()
                raise
            self._require_store()
            return result

        return self.patience.call(attempt)

    def _do(self, action: str, name: str, operation: Callable[..., T], *arguments: object) -> T:
        """Run one operation on the file `name` and return its result, retrying if the store is temporarily unavailable.

        A local folder can vanish with its mount, which would make its files seem to be missing. So a local store's
        marker file is checked before and after the operation. An object store needs no such check.
        """
        patiently = self.outlast if self.local else self.patience.call
        return patiently(lambda: self._once(f"{action} {self}/{name}", operation, name, *arguments))

    def _list_folders_above(self, name: str) -> None:
        """Open each parent folder of a file, so that NFS refreshes its cached listing of them.

        Otherwise NFS can report for a minute that a file which another machine has just written is missing.
        """
        for folder in reversed(Path(name).parents):
            path = Path(self.root, folder)
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(path) as entries:
                next(entries, None)

    # Reading

    def read(self, name: str) -> bytes | None:
        """Return a file's whole content, never a mix of two versions, or None if there is no such file."""
        return self._do("read", name, self._read)

    def _read(self, name: str) -> bytes | None:
        data = self._read_whole(name)
        if data is None and self.local:
            self._list_folders_above(name)
            data = self._read_whole(name)
        return data

    def _read_whole(self, name: str) -> bytes | None:
        """Read a file in a single request, or return None if it is missing.

        The file is opened as a stream on GCS, and for random access elsewhere, because a stream on S3 makes one request
        per 256 KB.
        """
        path = f"{self.root}/{name}"
        on_gcs = self.fs.type_name == "gcs"
        try:
            file = self.fs.open_input_stream(path, compression=None) if on_gcs else self.fs.open_input_file(path)
        except FileNotFoundError:
            return None
        with file, suppress(FileNotFoundError):
            data = file.read()
            # Arrow asks for an object's size and then for that many bytes, so it cuts short one that grew in between.
            if self.local or self.fs.get_file_info(path).size == len(data):
                return data
        raise StoreAway(f"cannot read {self}/{name}: it changed while it was being read")

    def read_sealed(self, name: str) -> bytes | None:
        """Read a file that ends with its own checksum, as `write_sealed` writes it, or return None if it is missing.

        Raises:
            Damaged: The checksum does not match. The file has been deleted.
        """
        data = self.read(name)
        if data is None:
            return None
        if hashlib.sha256(memoryview(data)[:-SEAL_BYTES]).digest() != data[-SEAL_BYTES:]:
            self.delete(name)
            raise Damaged(f"{self}/{name} is damaged")
        return data[:-SEAL_BYTES]

    def is_file(self, name: str) -> bool:
        return self._do("read", name, self._kind) == fs.FileType.File

    def _kind(self, name: str) -> fs.FileType:
        kind = self.fs.get_file_info(f"{self.root}/{name}").type
        if kind == fs.FileType.NotFound and self.local:
            self._list_folders_above(name)
            kind = self.fs.get_file_info(f"{self.root}/{name}").type
        return kind

    def entries(self, folder: str, recursive: bool = False) -> list[fs.FileInfo]:
        """List the files and folders in a folder, with sizes and times. A missing folder counts as empty."""
        return self._do("list", folder, self._entries, recursive)

    def _entries(self, folder: str, recursive: bool) -> list[fs.FileInfo]:
        if self.local:
            self._list_folders_above(folder)
        selector = fs.FileSelector(f"{self.root}/{folder}", allow_not_found=True, recursive=recursive)
        return self.fs.get_file_info(selector)

    def names(self, folder: str) -> list[str]:
        """List the names of the files and folders directly in a folder, leaving out temporary files."""
        # On gs:// a plain listing shows no folders, so they are read off the paths of the files in them.
        entries = self.entries(folder, recursive=self.fs.type_name == "gcs")
        if self.local:
            names = [entry.base_name for entry in entries]
        else:
            start = len(f"{self.root}/{folder}".rstrip("/")) + 1
            names = [entry.path[start:].split("/")[0] for entry in entries]
        return [name for name in dict.fromkeys(names) if name and not name.endswith(".tmp")]

    # Writing

    def write(self, name: str, data: bytes, unless: Callable[[], object] = lambda: False) -> bool:
        """Write a file atomically, so that readers see the old content or the new. Return whether it was written.

        The write is skipped if `unless` returns true. That is asked before every try, since other processes may have
        moved on while this one was cut off from the store.
        """
        # All tries share one temporary name, because a try that fails may be unable to delete its file.
        temporary = f"{self.root}/{name}.{uuid.uuid4().hex}.tmp"

        def one_try(name: str) -> bool:
            if unless():
                return False
            self._check_claim()
            if self.local:
                self._write_and_rename(name, data, temporary)
            else:  # an object appears only once its upload is whole
                with self.fs.open_output_stream(f"{self.root}/{name}", compression=None) as stream:
                    stream.write(data)
            return True

        return self._do("write", name, one_try)

    def _check_claim(self) -> None:
        """Refuse to write if another run took over this process's lock on the sweep during an outage of the store."""
        if self.claim is not None and self.patience.last_outage > -math.inf and not self.is_file(self.claim):
            raise StoreError(
                f"another launcher took over while this one was cut off from {self}. See masksweep status."
            )

    def _write_and_rename(self, name: str, data: bytes, temporary: str) -> None:
        if not self.is_store:  # a store that has gone missing must not be replaced by an empty one
            os.makedirs(self.root, exist_ok=True)
        for folder in reversed(Path(name).parents[:-1]):
            Path(self.root, folder).mkdir(exist_ok=True)
        try:
            with open(temporary, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, f"{self.root}/{name}")
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def write_sealed(self, name: str, data: bytes) -> None:
        """Write a file followed by its SHA-256, so that damage shows even though no checksum is stored elsewhere."""
        self.write(name, data + hashlib.sha256(data).digest())

    def delete(self, name: str) -> None:
        """Delete a file or a folder, if it is there."""
        self._do("delete", name, self._delete)

    def _delete(self, name: str) -> None:
        kind = self._kind(name)
        with suppress(FileNotFoundError):
            if kind == fs.FileType.Directory:
                self.fs.delete_dir(f"{self.root}/{name}")
            elif kind != fs.FileType.NotFound:
                self.fs.delete_file(f"{self.root}/{name}")
