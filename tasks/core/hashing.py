"""Digests of values, and of files. A file that has not changed since it was read is not read again."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.core.activity import mark_activity
from tasks.core.cache import cache_folder
from tasks.core.errors import InputError


def digest_of(value: Any) -> str:
    """The SHA-256 of a value's canonical JSON."""
    return hashlib.sha256(
        json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
    ).hexdigest()


def stamp_of(path: str | Path) -> str:
    """Changes whenever the file is written or replaced."""
    stat = os.stat(path)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def read_digest(path: str | Path) -> bytes:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
            mark_activity()
    return digest.digest()


def file_digests(root: Path, names: Sequence[str]) -> list[bytes]:
    """The SHA-256 of each file under `root`. A file is read again only if its size, times or inode changed."""
    record = cache_folder() / "digests" / f"{digest_of(str(root.resolve()))}.parquet"
    known: dict[str, tuple[str, bytes]] = {}
    with suppress(OSError, pa.ArrowException):
        columns = pq.read_table(record, page_checksum_verification=True).to_pydict()
        known = dict(zip(columns["name"], zip(columns["stamp"], columns["digest"], strict=True), strict=True))

    def refresh(part: Sequence[str]) -> bool:
        changed = False
        for name in part:
            path = f"{root}/{name}"
            stamp = stamp_of(path)
            if name not in known or known[name][0] != stamp:
                known[name], changed = (stamp, read_digest(path)), True
        return changed

    try:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            changes = list(pool.map(refresh, (names[start : start + 512] for start in range(0, len(names), 512))))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Restore or remove it.") from error
    if any(changes):
        stamps, digests = zip(*known.values(), strict=True)
        with suppress(OSError):  # a read-only cache only costs time
            record.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=record.parent, delete=False) as file:
                table = pa.table({"name": list(known), "stamp": stamps, "digest": digests})
                pq.write_table(table, file, write_page_checksum=True)
            os.replace(file.name, record)
    return [known[name][1] for name in names]


def file_digest(path: Path) -> str:
    return file_digests(path.parent, [path.name])[0].hex()
