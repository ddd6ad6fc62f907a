"""SHA-256 digests of JSON values and of files. File digests are cached, so an unchanged file is read only once."""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa

from tasks.core.activity import mark_activity
from tasks.core.cached_tables import CachedTable
from tasks.core.errors import InputError

_FILES_PER_TASK = 512


def digest_of(value: Any) -> str:
    """Return the SHA-256 of a value's canonical JSON (sorted keys, no spaces), in hexadecimal."""
    return hashlib.sha256(
        json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
    ).hexdigest()


def stamp_of(path: str | Path) -> str:
    """Return a file's size, times and inode as a string, which changes whenever the file is written or replaced."""
    stat = os.stat(path)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def read_digest(path: str | Path) -> bytes:
    """Read a whole file and return its SHA-256, without using the cache."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
            mark_activity()
    return digest.digest()


def file_digests(root: Path, names: Sequence[str]) -> list[bytes]:
    """Return the SHA-256 of each named file under `root`.

    The digests are cached on this machine. A file is read again only if its size, times or inode have changed.
    """
    cache = CachedTable("digests", digest_of(str(root.resolve())))
    known: dict[str, tuple[str, bytes]] = {}  # each file's stamp and digest
    if (table := cache.read()) is not None:
        columns = table.to_pydict()
        known = dict(zip(columns["name"], zip(columns["stamp"], columns["digest"], strict=True), strict=True))

    def refresh(batch: Sequence[str]) -> bool:
        """Hash the files that are new or have changed, and return whether there were any."""
        changed = False
        for name in batch:
            path = f"{root}/{name}"
            stamp = stamp_of(path)
            if name not in known or known[name][0] != stamp:
                known[name] = (stamp, read_digest(path))
                changed = True
        return changed

    batches = (names[start : start + _FILES_PER_TASK] for start in range(0, len(names), _FILES_PER_TASK))
    try:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            changes = list(pool.map(refresh, batches))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Restore or remove it.") from error
    if any(changes):
        stamps, digests = zip(*known.values(), strict=True)
        cache.write(pa.table({"name": list(known), "stamp": stamps, "digest": digests}))
    return [known[name][1] for name in names]


def file_digest(path: Path) -> str:
    """Return one file's SHA-256 in hexadecimal, from the cache if the file has not changed."""
    return file_digests(path.parent, [path.name])[0].hex()
