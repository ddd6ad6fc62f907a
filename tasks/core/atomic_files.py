"""Atomic writes to local files, so that a reader sees either the old content or all of the new."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` when the block ends without an error.

    The block must create the temporary file and close it, and the folder must exist already. If the block or the
    rename fails, the temporary file is removed and `path` stays as it was. The temporary name is unique and ends in
    `.tmp`, so several processes may replace the same file at once.
    """
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
