"""The folder that a report is written to, and how to tell which files there came from the same sweep's report."""

import html
import os
import re
from collections.abc import Collection, Sequence

from orchestrator.report.shared_folder import FolderRecord, SharedFolder, content_digest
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
    """Return the modification time, in seconds, of each file in a report's folder and its two subfolders."""
    start = len(f"{folder.files.root}/{folder.prefix}")
    parts = ((folder.prefix + part).rstrip("/") for part in ("", "tables", "figures"))
    entries = (entry for part in parts for entry in folder.files.entries(part) if entry.is_file)
    return {entry.path[start:]: entry.mtime_ns / 1e9 for entry in entries}


def _record_from_page(folder: SharedFolder, also: Collection[str]) -> FolderRecord | None:
    """Rebuild the record of which files in a folder belong to a report, from the list in the report's HTML page.

    The files named in `also` count as listed. A file that was modified after the report was finished is recorded
    without a digest, so that it is treated as the user's edit. Returns None if the folder holds no report.
    """
    page = (folder.read(layout.REPORT_PAGE) or b"").decode(errors="replace")
    title = _TITLE.search(page)
    if title is None:
        return None
    times = _times_written(folder)
    listed = [stem + ending for stem, endings in _LISTED.findall(page) for ending in endings.split(", ")]
    report_times = {name: times[name] for name in (*listed, *also, layout.REPORT_PAGE) if name in times}
    finished = report_times[layout.REPORT_PAGE]
    if not folder.prefix:  # not in a store, where the page alone is rewritten whenever the report is sent elsewhere
        finished = min(finished, max((times[name] for name in listed if name in times), default=finished))
    record = FolderRecord(html.unescape(title[1]))
    for name, time in report_times.items():
        record.files[name] = [] if time > finished + CLOCK_SLACK else [content_digest(folder.read(name) or b"")]
    return record


class Destination:
    """The folder that one report is written to, which may also hold the user's files but no other sweep's report.

    `prefix` is the folder's path within a store, and is empty for a folder that the user chose.
    """

    def __init__(self, files: Files, prefix: str, name: str, stores: Sequence[Store]) -> None:
        self.folder = SharedFolder(files, prefix, RECORD)
        self.name = name
        full = [str(store) for store in stores]
        # A relative path stays true when the folder and the store are moved together, and a full one when they are not.
        relative = [os.path.relpath(path, str(self.folder)) for path in full]
        self.stores = [digest_of(paths)[:16] for paths in (full, relative)]

    def own_files(self, to_write: Collection[str] = ()) -> dict[str, list[str]]:
        """Return the files that an earlier version of this report wrote to the folder, with their digests.

        Raises `InputError` if the folder holds another sweep's report.
        """
        folder = self.folder
        # A store's page may be a copy of one that was sent elsewhere, and then may not list the files beside it.
        found = folder.record() or _record_from_page(folder, also=to_write if folder.prefix else ())
        if found is None:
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
        """Write the report's files, and delete those left over from its last version unless `keep_the_rest` is set."""
        self.folder.update(FolderRecord(self.name, self.stores, self.own_files(contents)), contents, keep_the_rest)
