"""A drop-in `python` command that has its program run by a fork of tests/fork_server.py.

The fork gets this process's arguments, environment, folder, open files and signal settings. This process passes signals
on to the fork and ends as the fork does, and the fork is killed if this process is.
"""

import contextlib
import marshal
import os
import signal
import socket
import sys

FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main():
    if any(argument.endswith("reaper.py") for argument in sys.argv):  # it would kill this process, and so itself
        python = os.environ["MASKSWEEP_TEST_PYTHON"]
        os.execv(python, [python, *sys.argv[1:]])
    listed = map(int, os.listdir("/proc/self/fd"))
    descriptors = [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)  # until there is a fork to pass them to
    request = {
        "arguments": sys.argv[1:],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "descriptors": descriptors,
        "blocked": [int(number) for number in blocked],
        "ignored": [int(number) for number in FORWARDED_SIGNALS if signal.getsignal(number) == signal.SIG_IGN],
    }
    server = socket.socket(socket.AF_UNIX)
    server.connect(os.path.join(os.path.dirname(sys.argv[0]), "socket"))
    socket.send_fds(server, [b"."], descriptors)
    server.sendall(marshal.dumps(request))
    for number in descriptors:
        os.close(number)

    replies = server.makefile()
    fork = int(replies.readline())

    def forward(number, frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, number)

    for number in FORWARDED_SIGNALS:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)  # whether they are blocked is up to the fork
    code = int(replies.readline() or 1)
    if code < 0:
        for number in FORWARDED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
