"""Working out from its name which split a shard or an array belongs to, and checking that no shard is missing."""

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
    """Return a shard's name in lower case, without its ending and the hash or UUID that some writers add."""
    return re.sub(_RANDOM_PART, "", re.sub(_ENDING, "", name.lower()))


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", _stem(name))


def _split_part(path: str) -> tuple[str, str]:
    """Return the last word in a path that names a split, and the name of the file or folder that contains it."""
    found = [(word, part) for part in path.split("/") for word in _words(part) if word in _SPLIT_WORDS]
    return found[-1] if found else (WHOLE, "")


def splits_from_names(paths: Collection[str]) -> dict[str, str]:
    """Work out each data file's split from its path, and return a map from path to split.

    `test-0003.tar` belongs to `test`. Further words in a name make a separate split, so `test_ood.parquet` belongs to
    `test_ood`. Words that all the training files also have are ignored, so `pets-test.tar` beside `pets-train.tar`
    belongs to `test`. Without training files, the words that all the files share are ignored.
    """
    parts = {path: _split_part(path) for path in paths}
    extra_words = {path: set(_words(part)) - {word} - _FILLERS for path, (word, part) in parts.items() if word}
    of_training = [words for path, words in extra_words.items() if parts[path][0] in TRAIN_NAMES]
    shared = set.intersection(*(of_training or list(extra_words.values()) or [set()]))
    splits = {}
    for path, (word, part) in parts.items():
        if extra_words.get(path, shared) - shared:
            splits[path] = re.sub(r"[-_.]\d+(-of-\d+)?$", "", _stem(part))  # the name without its shard number
        else:
            splits[path] = word
    return splits


def _series(name: str) -> str:
    """Return what the shards of one series have in common: the file's name with each number replaced by #."""
    return re.sub(r"\d+", "#", _stem(PurePosixPath(name).name))


def is_in_same_series(name: str, others: Collection[str]) -> bool:
    """Return whether a file's name differs from one of the others only in its numbers and its folder."""
    return _series(name) in map(_series, others)


def _last_number(name: str) -> str | None:
    found = re.search(r"\d+$", _stem(name))
    return found[0] if found else None


def check_shards(root: Path, split: str, files: dict[str, list[str]], excluded: list[str]) -> None:
    """Raise `InputError` unless a split's files are one complete series of shards.

    `files` has the files of every split. The `excluded` files were left out on purpose, so they do not count as gaps.
    """
    names = files[split]
    all_names = [name for split_names in files.values() for name in split_names]
    about = f"split '{split}' in {root}" if split else str(root)
    if len({PurePosixPath(name).parent for name in names}) > 1:
        raise InputError(f"{root} has '{split}' files in several folders ({some(names, 3)}). Point at one.")
    # Files in a folder of their own belong together, whatever they are called.
    has_own_folder = len(names) == len(all_names) if split == WHOLE else _split_part(Path(names[0]).name)[0] == WHOLE
    examples = {_series(name): name for name in names}
    word_sets = [set(_words(PurePosixPath(name).name)) for name in examples.values()]
    # One name is a variant of another if it only adds words, as data_ood does to data.
    has_a_variant = any(words and words < other for words in word_sets for other in word_sets)
    if len(examples) > 1 and (has_a_variant or not has_own_folder):
        raise InputError(
            f"{about} would be made of files that are not one series of shards ({some(examples.values(), 3)}). "
            "Rename them, leave some out with exclude:, or point path: at one."
        )
    for series in examples:
        included = [name for name in names if _series(name) == series]
        left_out = [name for name in excluded if _series(name) == series]
        if re.search(_OF_SO_MANY, PurePosixPath(included[0]).name):
            _check_count(about, included, left_out)
        else:
            in_any_split = [name for name in all_names if _series(name) == series]
            _check_numbers(about, included + left_out, in_any_split + left_out)


def _incomplete_error(about: str, cause: str) -> InputError:
    return InputError(
        f"{about} {cause}. Fetch what is missing. To use a part of a split on purpose, point path: at one file, or "
        "number the files anew."
    )


def _number_and_total(name: str) -> tuple[int, int]:
    number, total = re.findall(_OF_SO_MANY, name)[-1]
    return int(number), int(total)


def _check_count(about: str, names: Sequence[str], excluded: Sequence[str]) -> None:
    """Check that shards with names such as 00002-of-00003 are all present, and all from one version of the data."""
    places = list(map(_number_and_total, names))
    excluded_places = list(map(_number_and_total, excluded))
    total = places[0][1]
    if len(set(places)) < len(places) or any(other != total for _, other in places) or len(places) > total:
        raise InputError(f"{about} has the shards of several versions ({some(names, 4)}). Remove the stale ones.")
    present = len({place for place in places + excluded_places if place[1] == total})
    if present < total:
        raise _incomplete_error(about, f"has only {present} of its {total} shards")


def _check_numbers(about: str, names: Sequence[str], all_names: Sequence[str]) -> None:
    """Raise `InputError` if there is a gap in the numbers at the end of a split's shard names, `names`.

    `all_names` are the shards of all the splits. If no number repeats among them, the numbering is taken to run across
    the splits, and they are all checked as one sequence.
    """
    written = list(filter(None, map(_last_number, names)))
    everywhere = list(filter(None, map(_last_number, all_names)))
    if not written:
        return
    numbers = sorted(map(int, everywhere if len(set(everywhere)) == len(everywhere) else written))
    if written[0].startswith("0"):  # a zero-padded number is not a year or a version, so it counts from 0 or 1
        numbers.insert(0, 0)
    for lower, higher in pairwise(numbers):
        if higher > lower + 1:
            raise _incomplete_error(about, f"lacks shard number {lower + 1} (it has {some(names, 3)})")
