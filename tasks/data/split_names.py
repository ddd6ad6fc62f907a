"""Which split a shard or an array belongs to, going by its name, and whether a split has all its shards."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

from tasks.core.errors import InputError, some
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE

_SPLIT_WORDS = (*TRAIN_NAMES, *EVAL_NAMES, "extra")
_FILLERS = {"data", "dataset", "set", "split", "images", "shard", "shards", "part", "batch", "chunk", "of"}
_ENDING = r"(\.(snappy|zstd|gz))?\.(parquet|arrow|tar)$"
_RANDOM_PART = r"[-_][0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[-_](?=\d*[a-f])[0-9a-f]{8,}\b"
_OF_SO_MANY = r"(\d+)-of-(\d+)"


def _stem(name: str) -> str:
    """In lower case, without the ending and the hash or UUID that some writers add."""
    return re.sub(_RANDOM_PART, "", re.sub(_ENDING, "", name.lower()))


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", _stem(name))


def _split_part(path: str) -> tuple[str, str]:
    """The last word of a path that is a split's name, and the name of the file or folder that has that word."""
    found = [(word, part) for part in path.split("/") for word in _words(part) if word in _SPLIT_WORDS]
    return found[-1] if found else (WHOLE, "")


def splits_of(paths: Collection[str]) -> dict[str, str]:
    """The split of each path: `pets-test-0003.tar` is of test, and `test_ood.parquet` is of test_ood.

    Other words beside a split's name make it a split of its own, unless the training files have them too, as they
    have the data set's name. Without training files, those are the words that all the files share.
    """
    parts = {path: _split_part(path) for path in paths}
    others = {path: set(_words(part)) - {word} - _FILLERS for path, (word, part) in parts.items() if word}
    training = [words for path, words in others.items() if parts[path][0] in TRAIN_NAMES]
    shared = set.intersection(*(training or list(others.values()) or [set()]))
    return {
        path: re.sub(r"[-_.]\d+(-of-\d+)?$", "", _stem(part)) if others.get(path, shared) - shared else word
        for path, (word, part) in parts.items()
    }


def _series(name: str) -> str:
    """What the names of one series of shards have in common: all but their folders and their numbers."""
    return re.sub(r"\d+", "#", _stem(PurePosixPath(name).name))


def is_of_a_series(name: str, others: Collection[str]) -> bool:
    """Whether a file's name differs from one of these only in its numbers and its folder."""
    return _series(name) in map(_series, others)


def _last_number(name: str) -> str | None:
    found = re.search(r"\d+$", _stem(name))
    return found[0] if found else None


def check_shards(root: Path, split: str, files: dict[str, list[str]], excluded: list[str]) -> None:
    """Refuse a split whose files are not one whole series. `files` has every split's; the `excluded` leave no gap."""
    names, all_names = files[split], [name for own in files.values() for name in own]
    about = f"split '{split}' in {root}" if split else str(root)
    if len({PurePosixPath(name).parent for name in names}) > 1:
        raise InputError(f"{root} has '{split}' files in several folders ({some(names, 3)}). Point at one.")
    # A folder of their own says that files belong together, whatever they are called.
    has_own_folder = len(names) == len(all_names) if split == WHOLE else _split_part(Path(names[0]).name)[0] == WHOLE
    examples = {_series(name): name for name in names}
    words = [set(_words(PurePosixPath(name).name)) for name in examples.values()]
    has_a_variant = any(one and one < other for one in words for other in words)  # as data_ood is of data
    if len(examples) > 1 and (has_a_variant or not has_own_folder):
        raise InputError(
            f"{about} would be made of files that are not one series of shards ({some(examples.values(), 3)}). "
            "Rename them, leave some out with exclude:, or point path: at one."
        )
    for series in examples:
        own = [name for name in names if _series(name) == series]
        spared = [name for name in excluded if _series(name) == series]
        if re.search(_OF_SO_MANY, PurePosixPath(own[0]).name):
            _check_count(about, own, spared)
        else:
            _check_numbers(about, own + spared, [name for name in all_names if _series(name) == series] + spared)


def _incomplete(about: str, cause: str) -> InputError:
    return InputError(
        f"{about} {cause}. Fetch what is missing. To use a part of a split on purpose, point path: at one file, or "
        "number the files anew."
    )


def _check_count(about: str, names: Sequence[str], excluded: Sequence[str]) -> None:
    """For names such as 00002-of-00003, which say how many there are."""
    places, spared = (
        [tuple(map(int, re.findall(_OF_SO_MANY, name)[-1])) for name in each] for each in (names, excluded)
    )
    total = places[0][1]
    if len(set(places)) < len(places) or any(other != total for _, other in places) or len(places) > total:
        raise InputError(f"{about} has the shards of several versions ({some(names, 4)}). Remove the stale ones.")
    if (present := len({place for place in places + spared if place[1] == total})) < total:
        raise _incomplete(about, f"has only {present} of its {total} shards")


def _check_numbers(about: str, names: Sequence[str], all_names: Sequence[str]) -> None:
    """For names that end in a number. One run of numbers may have been shared out among the splits."""
    written, everywhere = (list(filter(None, map(_last_number, each))) for each in (names, all_names))
    if not written:
        return
    numbers = sorted(map(int, everywhere if len(set(everywhere)) == len(everywhere) else written))
    if written[0].startswith("0"):  # a padded number is a count from 0 or 1, and no year or version
        numbers.insert(0, 0)
    for lower, higher in pairwise(numbers):
        if higher > lower + 1:
            raise _incomplete(about, f"lacks shard number {lower + 1} (it has {some(names, 3)})")
