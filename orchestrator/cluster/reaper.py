"""A script that cleans up after a launcher: it ends the private Ray's processes, and deletes their scratch folder.

Ray's agents do not die with a launcher that is killed. The launcher holds this script's standard input open, so the
script notices when the launcher ends, however it ends.
"""

import os
import select
import shutil
import sys
from contextlib import suppress

import psutil


def reap(launcher: int, scratch: str) -> None:
    """Wait for the main masksweep process to finish, then kill the processes that it started and delete `scratch`.

    `launcher` is the main process's id. It holds this script's standard input open for as long as it needs Ray.
    """
    started: set[psutil.Process] = set()
    with suppress(psutil.Error):
        parent = psutil.Process(launcher)
        while not select.select([sys.stdin], [], [], 1)[0]:
            started = {process for process in started if process.is_running()} | set(parent.children(recursive=True))
    # Workers that began in the last second are known by the folder that Ray runs in.
    folder = os.path.realpath(os.path.join(scratch, "empty"))
    started |= {process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == folder}
    for process in started:
        with suppress(psutil.Error):  # psutil refuses if the pid has since gone to another process
            if process.pid != os.getpid():
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    reap(int(sys.argv[1]), sys.argv[2])
