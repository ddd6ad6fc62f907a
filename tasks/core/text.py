"""Reading the text files that users write, such as sweep files, plug-ins and labels files."""

import codecs
from pathlib import Path

from tasks.core.errors import InputError


def read_text(path: Path) -> str:
    """Return a file's text, with every kind of line ending turned into a newline.

    The file must be UTF-8, or UTF-16 with a byte-order mark, as Excel and PowerShell write it. Anything else raises
    `InputError`: no other encoding is guessed.
    """
    try:
        is_utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = path.read_text("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path}:1: this is binary, or UTF-16 without a byte-order mark. Save the file as UTF-8.")
    return text
