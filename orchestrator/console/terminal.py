"""Prints messages and tables for the user, and formats counts, durations and sizes.

Names and other text that come from users are printed literally, never as Rich markup or terminal control codes.
"""

import errno
import io
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from rich import filesize
from rich.cells import cell_len
from rich.console import Console

from orchestrator.console.redaction import redact


def clean(text: object) -> str:
    """Make text safe to print, by removing credentials and replacing control characters with question marks."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", redact(text))


def count(number: int, noun: str) -> str:
    """Format a number with its noun in the singular or plural, such as "1 cell" or "1,200 cells"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Format a length of time in seconds, minutes or hours, whichever reads best."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def amount(number: float) -> str:
    """Format a large number to three significant figures with a metric suffix, such as "1.25M"."""
    for suffix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:.3g}T"


def size(number: float) -> str:
    """Format a number of bytes, such as "1.2 MB"."""
    return filesize.decimal(round(number))


class _SafeStream:
    """An output stream whose writes never end a run, even if the reader has gone or a character cannot be encoded."""

    def __init__(self, stream: TextIO) -> None:
        if isinstance(stream, io.TextIOWrapper) and stream.errors != "backslashreplace":
            stream.reconfigure(errors="backslashreplace")
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # a closed pipe, or a closed terminal
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)


def _safe(stream: TextIO) -> TextIO:
    return cast(TextIO, _SafeStream(stream))


class Terminal:
    """The user's standard output and standard error, through which masksweep prints its messages."""

    def __init__(self) -> None:
        self.out = Console(file=_safe(sys.stdout), markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.err = Console(file=_safe(sys.stderr), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def write(self, text: str) -> None:
        """Write text to standard output exactly as given, without cleaning it or adding a newline."""
        self.out.file.write(text)
        self.out.file.flush()

    def say(self, text: object = "", style: str | None = None) -> None:
        """Print a line to standard output, in a Rich style such as "bold" if one is given."""
        self.out.print(clean(text), style=style)

    def warn(self, text: object) -> None:
        """Print a warning to standard error."""
        self.err.print(f"Warning: {clean(text)}", style="yellow")

    def error(self, text: object) -> None:
        """Print an error message to standard error."""
        self.err.print(f"Error: {clean(text)}", style="red")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Print rows as a table with aligned columns under a bold header.

        Rich's own tables are not used, because they take seconds over ten thousand rows and cut long names short.
        """
        cached_clean = cache(clean)  # most entries of a long table repeat
        texts = [[cached_clean(str(entry)) for entry in row] for row in (header, *rows)]
        widths = [max(cell_len(row[column]) for row in texts) for column in range(len(header))]
        lines = []
        for row in texts:
            padded = (text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
            lines.append("  ".join(padded).rstrip())
        self.say(lines[0], "bold")
        self.write("".join(f"{line}\n" for line in lines[1:]))

    @contextmanager
    def hide_other_output(self) -> Iterator[Callable[[Path], None]]:
        """Hide all output except masksweep's own messages, including that of child processes and C libraries.

        Yields a function that takes the path of a log file, and sends the hidden output there, both past and future.
        If that function is never called, the hidden output is discarded.
        """
        streams = ((1, self.out, sys.stdout), (2, self.err, sys.stderr))

        def redirect_to(file: BinaryIO) -> None:
            for descriptor, _, stream in streams:
                stream.flush()
                os.dup2(file.fileno(), descriptor)

        def send_to_log(log: Path) -> None:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                redirect_to(file)
                hidden.seek(0)
                file.write(hidden.read())
                hidden.truncate(0)

        with tempfile.TemporaryFile("a+b") as hidden:
            for descriptor, console, stream in streams:
                console.file = _safe(os.fdopen(os.dup(descriptor), "w", encoding=stream.encoding))
            try:
                redirect_to(hidden)
                yield send_to_log
            finally:
                for descriptor, console, stream in streams:
                    with suppress(OSError):  # the log's disk may be full
                        stream.flush()
                    os.dup2(console.file.fileno(), descriptor)
                    console.file.close()
                    console.file = _safe(stream)
