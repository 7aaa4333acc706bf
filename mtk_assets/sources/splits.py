"""The splits that a corpus gives its sources, in a column or in the names of its files and folders."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

SPLIT_COLUMN = "split"
# The words that Hugging Face datasets looks for. A later split is more held out.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("dev", "val", "valid", "validation"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def most_held_out(splits: Iterable[str | None]) -> str | None:
    found = set(splits)
    return next((split for split in reversed(SPLIT_WORDS) if split in found), None)


def split_in_value(value: Any) -> str | None:
    """By a word in a column's value, as in train-clean-100 or dev.other."""
    found = _splits_among(re.findall("[a-z]+", str(value).lower()))
    return found[0] if len(found) == 1 else None


def split_in_path(path: str) -> str | None:
    """By a word in the names of its folders and its shard, or else in its own, as in dev-clean/ or test-00000.parquet.

    A word must be in lower case, so "Val Kilmer.wav" names no split. A folder's whole name may be in any, as in TEST.
    """
    *folders, file = path.split("/")
    folders = [name.lower() if name.isalpha() else name for name in folders]
    for names in (folders, [file.rpartition(".")[0] or file]):
        if split := most_held_out(_splits_among(re.split(r"[-._ 0-9]", " ".join(names)))):
            return split
    return None


def more_held_out(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Of two rows for one source, the second's values that name a more held-out split, in whichever column."""
    found = {}
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            one, other = split_in_value(first[name]), split_in_value(second[name])
            if one != other == most_held_out([one, other]) and (one or name.lower() == SPLIT_COLUMN):
                found[name] = second[name]
    return found


def _splits_among(words: list[str]) -> list[str]:
    return [split for split, own in SPLIT_WORDS.items() if not set(own).isdisjoint(words)]
