"""Where a report goes, and which of the files that are already there belong to it."""

import html
import os
import re
from collections.abc import Collection, Sequence

from orchestrator.report.folder import SharedFolder, Written, content_digest
from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.store.steps import Store
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of

RECORD = ".masksweep-report.json"
CLOCK_SLACK = 2  # seconds by which a file that was written before the page may seem to be newer
_TITLE = re.compile(r"<title>(.*): masksweep report</title>")
_LISTED = re.compile(r"Files: ((?:tables|figures)/[a-z0-9-]+)(\.tex, \.md, \.csv|\.pdf, \.png)</p>")


def _times_written(folder: SharedFolder) -> dict[str, float]:
    """Of each file in the folder, in its tables and in its figures, in seconds."""
    start = len(f"{folder.files.root}/{folder.prefix}")
    parts = ((folder.prefix + part).rstrip("/") for part in ("", "tables", "figures"))
    entries = (entry for part in parts for entry in folder.files.entries(part) if entry.is_file)
    return {entry.path[start:]: entry.mtime_ns / 1e9 for entry in entries}


def _record_from_page(folder: SharedFolder, also: Collection[str]) -> Written | None:
    """For a report without a record. Its page names the sweep and lists the files, to which `also` adds some.

    The page was written right after the last of the files, so whatever is newer than that has been edited.
    """
    page = (folder.read(layout.REPORT_PAGE) or b"").decode(errors="replace")
    if (title := _TITLE.search(page)) is None:
        return None
    times = _times_written(folder)
    listed = [stem + ending for stem, endings in _LISTED.findall(page) for ending in endings.split(", ")]
    own = {name: times[name] for name in (*listed, *also, layout.REPORT_PAGE) if name in times}
    finished = own[layout.REPORT_PAGE]
    if not folder.prefix:  # a store's page is also rewritten alone, whenever the report is sent elsewhere
        finished = min(finished, max((own[name] for name in listed if name in own), default=finished))
    record = Written(html.unescape(title[1]))
    for name, time in own.items():
        record.files[name] = [] if time > finished + CLOCK_SLACK else [content_digest(folder.read(name) or b"")]
    return record


class Destination:
    """A folder for one report. `prefix` is its path in a store, and is empty for a folder of the user's."""

    def __init__(self, files: Files, prefix: str, name: str, stores: Sequence[Store]) -> None:
        self.folder, self.name = SharedFolder(files, prefix, RECORD), name
        full = [str(store) for store in stores]
        # A relative path stays true when the folder and the store are moved together, and a full one when they are not.
        relative = [os.path.relpath(path, str(self.folder)) for path in full]
        self.stores = [digest_of(paths)[:16] for paths in (full, relative)]

    def own_files(self, to_write: Collection[str] = ()) -> dict[str, list[str]]:
        """What this report wrote there before. Raises `InputError` if the folder holds another sweep's report."""
        folder = self.folder
        # A store's page may be a copy of one that was sent elsewhere, and then lists other files than lie beside it.
        if (found := folder.record() or _record_from_page(folder, to_write if folder.prefix else ())) is None:
            return {}
        same_store = not found.stores or not set(found.stores).isdisjoint(self.stores)
        if found.name == self.name and same_store:
            return found.files
        if any(folder.read(file) is not None for file in found.files):
            whose = f"'{found.name}'" if found.name != self.name else f"a '{self.name}' in another store"
            raise InputError(
                f"{folder} holds the report of {whose}, and the two would be mixed. Choose another folder with -o, "
                "such as one inside it, or delete that report's index.html, tables and figures."
            )
        return {}

    def write(self, contents: dict[str, bytes], keep_the_rest: bool = False) -> None:
        self.folder.update(Written(self.name, self.stores, self.own_files(contents)), contents, keep_the_rest)
