"""Downloads that cannot hang: each has a timeout, and is retried a few times if its failure may be temporary."""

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
TRIES = 4
FIRST_PAUSE = 1.0  # seconds before the second try; each later pause is twice as long
GCS_RETRY_SECONDS = 5  # about what Arrow allows for S3. By default it retries GCS silently for 15 minutes


def filesystem_at(uri: str) -> tuple["fs.FileSystem", str]:
    """Return the Arrow file system for a URI such as `s3://bucket/key`, and the URI's path within that file system.

    For Google Cloud Storage, Arrow's own retries are kept short, so that the caller hears of a failure soon.
    """
    from pyarrow import fs

    if uri.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in uri:
        uri += f"{'&' if '?' in uri else '?'}retry_limit_seconds={GCS_RETRY_SECONDS}"
    return fs.FileSystem.from_uri(uri)


def _is_temporary(error: BaseException) -> bool:
    """Return whether retrying could cure an error. It cannot cure a refusal such as 404, or a local disk's fault."""
    status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    is_local = isinstance(error, OSError) and error.filename is not None
    return isinstance(error, Exception) and not is_local


def with_retries(download: Callable[[], T], may_pass: Callable[[BaseException], bool] = lambda error: True) -> T:
    """Call `download` until it succeeds, at most `TRIES` times, and return its result.

    Only errors that may be temporary are retried. `may_pass` can rule out more errors, by returning False for them.
    """
    import tenacity  # imported late, because the GPU check imports this module on hosts that lack tenacity

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: _is_temporary(error) and may_pass(error)),
        wait=tenacity.wait_exponential(FIRST_PAUSE),
        stop=tenacity.stop_after_attempt(TRIES),
        reraise=True,
    )(download)


@contextmanager
def _sockets_time_out() -> Iterator[None]:
    """Give new sockets a default timeout inside the block, since torchvision's downloads accept no timeout."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)


def download_once(target: Path, download: Callable[[Path], object], what: str) -> Path:
    """Create the folder `target` by calling `download`, unless it exists already, and return its path.

    `download` fills a temporary folder, which is renamed to `target` only when it is complete. A file lock makes other
    processes wait. `what` names the download in the `InputError` that is raised if it fails.
    """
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
