"""What the user reads. Users' text is printed as text, never as markup or control codes."""

import errno
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from rich.cells import cell_len
from rich.console import Console

from orchestrator.console.redaction import redact


def clean(text: object) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", redact(text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def amount(number: float, units: Sequence[str] = ("", "k", "M", "G", "T")) -> str:
    power = max((power for power in range(len(units)) if number >= 999.5 * 1000 ** (power - 1) and power), default=0)
    return f"{number / 1000**power:.3g}{units[power]}"


def size(number: float) -> str:
    return amount(number, (" B", " kB", " MB", " GB", " TB"))


class _Outlet:
    """A stream whose reader may go away, as a pipe's or a closed terminal's does, without ending the work."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        try:
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self.stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)


def _outlet(stream: TextIO) -> TextIO:
    return cast(TextIO, _Outlet(stream))


class Terminal:
    def __init__(self) -> None:
        self.out = Console(file=_outlet(sys.stdout), markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.err = Console(file=_outlet(sys.stderr), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def write(self, text: str) -> None:
        self.out.file.write(text)
        self.out.file.flush()

    def say(self, text: object = "", style: str | None = None) -> None:
        self.out.print(clean(text), style=style)

    def warn(self, text: object) -> None:
        self.err.print(f"Warning: {clean(text)}", style="yellow")

    def error(self, text: object) -> None:
        self.err.print(f"Error: {clean(text)}", style="red")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Aligned by hand, because Rich's tables take seconds over ten thousand rows and cut long names short."""
        cleaned = cache(clean)  # most cells of a long table repeat
        cells = [[cleaned(str(cell)) for cell in row] for row in (header, *rows)]
        widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header))]
        lines = [
            "  ".join(cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True)).rstrip()
            for row in cells
        ]
        self.say(lines[0], "bold")
        self.write("".join(f"{line}\n" for line in lines[1:]))

    @contextmanager
    def others_held(self) -> Iterator[Callable[[Path], None]]:
        """Keep all other output, that of child processes and C libraries too, off the terminal.

        Yields a function that moves what has come so far, and all that follows, to a log. Without it, that is lost.
        """
        streams = ((1, self.out, sys.stdout), (2, self.err, sys.stderr))

        def send_to(file: BinaryIO) -> None:
            for number, _, stream in streams:
                stream.flush()
                os.dup2(file.fileno(), number)

        def keep_in(log: Path) -> None:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                send_to(file)
                held.seek(0)
                file.write(held.read())
                held.truncate(0)

        with tempfile.TemporaryFile("a+b") as held:
            for number, console, stream in streams:
                console.file = _outlet(os.fdopen(os.dup(number), "w", encoding=stream.encoding))
            try:
                send_to(held)
                yield keep_in
            finally:
                for number, console, stream in streams:
                    with suppress(OSError):  # the log's disk may be full
                        stream.flush()
                    os.dup2(console.file.fileno(), number)
                    console.file.close()
                    console.file = _outlet(stream)
