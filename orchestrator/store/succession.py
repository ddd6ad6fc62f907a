"""A run's map takes the place of the last one under that name. Nothing that a file still names may get lost by it."""

from contextlib import suppress

from orchestrator.console.terminal import count
from orchestrator.store import layout
from orchestrator.store.keeping import EARLIER, Kept, KeptCell, key_of, read_kept, write_kept
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap, SweepSource
from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of


def _cells_of(sweep: SweepMap) -> list[KeptCell]:
    return [KeptCell(cell.id, cell.label, str(cell.names), cell.step_ids, cell.sources) for cell in sweep.cells]


def _joined(old: list[KeptCell], new: list[KeptCell]) -> list[KeptCell]:
    return list({(cell.id, *cell.steps): cell for cell in (*old, *new)}.values())


def take_over(store: Store, sweep: SweepMap) -> list[str]:
    """Save the map, and return what the user should be told."""
    source, notes, last = sweep.source, [], None
    assert source is not None
    with suppress(InputError):  # there is none, or it is damaged and this run rebuilds it
        last = SweepMap.load(store, sweep.name)
    cells, before = _cells_of(sweep), _cells_of(last) if last else []
    present = {cell.id for cell in cells}
    if last and last.source is None:
        write_kept(store, sweep.name, EARLIER, Kept(before))
    elif last and last.source and last.source.origin != source.origin and last.source.from_store != source.from_store:
        notes.append(
            f"the results of '{sweep.name}' were those of {last.source.origin}, and are now this file's. Its steps are "
            "kept. Give each file a name: of its own to see both."
        )
    kept = read_kept(store, sweep.name, key := key_of(source.from_store))
    undecided = {str(cell.names) for cell in sweep.cells if cell.pending}
    write_kept(store, sweep.name, key, _to_keep(kept, cells, source, bool(undecided)))
    is_whole = not source.overridden and not undecided
    if is_whole and any(cell.id in present for cell in read_kept(store, sweep.name, EARLIER).cells):
        store.files.delete(layout.kept_file(sweep.name, EARLIER))  # that was this file, which has now run whole
    sweep.save(store)
    absent = [cell for cell in _joined(before, kept.cells) if cell.id not in present and cell.names not in undecided]
    return notes + _left_out(store, absent)


def _to_keep(kept: Kept, cells: list[KeptCell], source: SweepSource, undecided: bool) -> Kept:
    whole = digest_of(source.written)
    if not source.overridden:  # while a search is undecided, the cells to be tested may be any that ran before
        return Kept(_joined(kept.cells, cells) if undecided else cells, whole)
    if kept.whole_of != whole:  # what the file names by itself is not known, so all that it has run stays
        return Kept(_joined(kept.cells, cells))
    # A cell that the file names has other steps once its data or code has changed.
    named = {cell.names for cell in kept.cells}
    return Kept(_joined(kept.cells, [cell for cell in cells if cell.names in named]), whole)


def _left_out(store: Store, absent: list[KeptCell]) -> list[str]:
    done = store.manifests({step for cell in absent for step in cell.steps})
    labels = {cell.id: cell.label for cell in absent if cell.steps and done.keys() >= set(cell.steps)}
    if not labels:
        return []
    cells = count(len(labels), "finished cell")
    return [f"this run's results leave out {cells}, whose steps are still in the store: {some(labels.values(), 8)}."]
