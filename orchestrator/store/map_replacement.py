"""Replaces a sweep's stored map when the sweep runs again, without exposing to `prune` any step that a file names."""

from orchestrator.console.terminal import count
from orchestrator.store import layout
from orchestrator.store.kept_cells import KeptCell, KeptList, key_of_file, read_kept, write_kept
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap, SweepSource
from orchestrator.store.upgrade import UNKNOWN_FILE_KEY
from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of


def replace_sweep_map(store: Store, sweep: SweepMap) -> list[str]:
    """Save the record of a sweep's run over the previous one, and update the list of cells protected from pruning.

    Returns:
        Messages for the user. One says that a different sweep file last ran under this name, and another lists finished
        cells that the new run leaves out. Each is present only if it applies.
    """
    source = sweep.source
    cells = _cells_of(sweep)
    present = {cell.id for cell in cells}
    undecided = {str(cell.names) for cell in sweep.cells if cell.pending}
    notes = []

    previous = _previous_map(store, sweep.name)
    previous_cells = _cells_of(previous) if previous else []
    if previous and not previous.source.is_known:
        write_kept(store, sweep.name, UNKNOWN_FILE_KEY, KeptList(previous_cells))
    elif previous and previous.source.origin != source.origin and previous.source.from_store != source.from_store:
        notes.append(
            f"the results of '{sweep.name}' were those of {previous.source.origin}, and are now this file's. Its steps "
            "are kept. Give each file a name: of its own to see both."
        )

    key = key_of_file(source.from_store)
    kept = read_kept(store, sweep.name, key)
    write_kept(store, sweep.name, key, _updated_list(kept, cells, source, is_undecided=bool(undecided)))
    is_whole_run = not source.overridden and not undecided
    if is_whole_run and any(cell.id in present for cell in read_kept(store, sweep.name, UNKNOWN_FILE_KEY).cells):
        # The unknown file has cells in common with this one, so it was this file, which has a list of its own.
        store.files.delete(layout.kept_file(sweep.name, UNKNOWN_FILE_KEY))
    sweep.save(store)

    earlier_cells = _union(previous_cells, kept.cells)
    absent = [cell for cell in earlier_cells if cell.id not in present and cell.names not in undecided]
    return notes + _note_on_absent_cells(store, absent)


def _previous_map(store: Store, name: str) -> SweepMap | None:
    """Load the record of a sweep's last run. Return None if there is none, or if it is damaged and must be rebuilt."""
    try:
        return SweepMap.load(store, name)
    except InputError:
        return None


def _cells_of(sweep: SweepMap) -> list[KeptCell]:
    return [KeptCell(cell.id, cell.label, str(cell.names), cell.step_ids, cell.sources) for cell in sweep.cells]


def _union(old: list[KeptCell], new: list[KeptCell]) -> list[KeptCell]:
    return list({(cell.id, *cell.steps): cell for cell in (*old, *new)}.values())


def _updated_list(kept: KeptList, cells: list[KeptCell], source: SweepSource, is_undecided: bool) -> KeptList:
    """Add a new run's `cells` to `kept`, a sweep file's list of the cells protected from pruning, and return the list.

    If the run has no overrides and no tuning study is undecided, its cells replace the list instead. A run with
    overrides adds only cells that the file itself names, if those are known. `kept` itself is not changed.
    """
    file_digest = digest_of(source.written)
    if not source.overridden:
        # Until a tuning study is decided, any cell that ran before may turn out to be a winner.
        return KeptList(_union(kept.cells, cells) if is_undecided else cells, file_digest)
    if kept.whole_of != file_digest:
        # The file has not run without overrides, so what it names is unknown. Everything that it has run stays.
        return KeptList(_union(kept.cells, cells))
    # Add only cells that the file itself names. Those have other steps if their data or code has changed.
    named = {cell.names for cell in kept.cells}
    return KeptList(_union(kept.cells, [cell for cell in cells if cell.names in named]), file_digest)


def _note_on_absent_cells(store: Store, absent: list[KeptCell]) -> list[str]:
    """Return a message that names the finished cells in `absent`, as a list of one, or [] if none has finished.

    `absent` holds the cells that were in earlier runs of the sweep and are not in the new run.
    """
    done = store.manifests({step for cell in absent for step in cell.steps})
    labels = {cell.id: cell.label for cell in absent if cell.steps and done.keys() >= set(cell.steps)}
    if not labels:
        return []
    cells = count(len(labels), "finished cell")
    return [f"this run's results leave out {cells}, whose steps are still in the store: {some(labels.values(), 8)}."]
