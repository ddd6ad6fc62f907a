"""Downloads that end: each has a timeout, and is tried again if its failure may pass."""

import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from filelock import FileLock

from tasks.core.errors import InputError

if TYPE_CHECKING:
    from pyarrow import fs

T = TypeVar("T")
SILENCE_SECONDS = 30.0  # a server that sends nothing for this long has failed
TRIES, FIRST_PAUSE = 4, 1.0
GCS_RETRY_SECONDS = 5  # about what Arrow gives S3. Its default for GCS is 15 minutes, in silence


def filesystem_at(uri: str) -> tuple["fs.FileSystem", str]:
    """Open an object store, and return it with the URI's path in it. It soon leaves a failure to its caller."""
    from pyarrow import fs

    if uri.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in uri:
        uri += f"{'&' if '?' in uri else '?'}retry_limit_seconds={GCS_RETRY_SECONDS}"
    return fs.FileSystem.from_uri(uri)


def _may_pass(error: BaseException) -> bool:
    """False for a server's refusal, such as 404, and for a fault of this machine's disk."""
    status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    is_local = isinstance(error, OSError) and error.filename is not None
    return isinstance(error, Exception) and not is_local


def with_retries(download: Callable[[], T], may_pass: Callable[[BaseException], bool] = lambda error: True) -> T:
    """Call `download` until it works, a few times at most. `may_pass` can rule out further kinds of error."""
    import tenacity  # a bare GPU host imports this module, but downloads nothing

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: _may_pass(error) and may_pass(error)),
        wait=tenacity.wait_exponential(FIRST_PAUSE),
        stop=tenacity.stop_after_attempt(TRIES),
        reraise=True,
    )(download)


@contextmanager
def _sockets_time_out() -> Iterator[None]:
    """torchvision's downloads take no timeout, and use the default one."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)


def download_once(target: Path, download: Callable[[Path], object], what: str) -> Path:
    """Have `download` fill a folder that becomes `target` only when it is whole. Other processes wait their turn."""
    if target.exists():
        return target
    partial = target.with_name(target.name + ".partial")

    def attempt() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            with _sockets_time_out():
                download(partial)
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(target.name + ".lock")):
            if not target.exists():
                with_retries(attempt)
    except Exception as error:
        raise InputError(
            f"could not download {what} into {target.parent}: {error}. Run the command again, "
            "set MASKSWEEP_CACHE to another folder, or point the sweep at a copy on disk."
        ) from error
    return target
