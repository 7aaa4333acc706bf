"""The splits that a corpus gives its sources, in a column or in the names of its files and folders."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

SPLIT_COLUMN = "split"
LIKE_SPLIT_COLUMN = frozenset(["subset", "set", "partition"])  # a manifest's, if its value names a split
# The words that Hugging Face datasets looks for. A later split is more held out.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("dev", "val", "valid", "validation"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SPLIT_BY_WORD = {word: split for split, words in reversed(SPLIT_WORDS.items()) for word in words}
_PART = "(?:(?:data)?set|data|split|list|manifest|audio|wav|clean|other)s?"  # as in "Test Set" or testlist.txt
_ONLY_A_SPLIT = re.compile(rf"({'|'.join(SPLIT_BY_WORD)})(?:[-_ 0-9]|{_PART})*(?:\..*)?", re.IGNORECASE)


def split_word(name: str) -> str:
    """The word for a split in a name, as in cuts_dev.jsonl, or "". If there are several, the most held out."""
    words = re.findall("[a-z]+", re.sub(f"{_PART}(?![a-z])", "", name.lower()))
    return next((word for word in SPLIT_BY_WORD if word in words), "")


def most_held_out(splits: Iterable[str | None]) -> str | None:
    found = set(splits)
    return next((split for split in reversed(SPLIT_WORDS) if split in found), None)


def split_in_value(value: Any) -> str | None:
    """The split that a column's value names, as in train-clean-100 or dev.other."""
    found = _splits_among(re.findall("[a-z]+", str(value).lower()))
    return found.pop() if len(found) == 1 else None


def split_in_path(path: str) -> str | None:
    """The split that a source's folders or shard name, as in dev-clean/ or test-00000.parquet, or else its file.

    A word must be in lower case, so "Val Kilmer.wav" names no split. A folder or a shard may be in capitals, or in any
    case if its name says nothing else, as "Test Set" and Dev.tar do.
    """
    *folders, file = path.split("/")
    folders = [split_word(name) if name.isupper() or _ONLY_A_SPLIT.fullmatch(name) else name for name in folders]
    for names in (folders, [file.rpartition(".")[0] or file]):
        if split := most_held_out(_splits_among(re.split(r"[-._ 0-9]", " ".join(names)))):
            return split
    return None


def more_held_out(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """For two rows of one source, the columns in which the second names a more held-out split than the first."""
    found = {}
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            one, other = split_in_value(first[name]), split_in_value(second[name])
            if one != other == most_held_out([one, other]) and (one or name.lower() == SPLIT_COLUMN):
                found[name] = second[name]
    return found


def _splits_among(words: list[str]) -> set[str]:
    return {SPLIT_BY_WORD[word] for word in words if word in SPLIT_BY_WORD}
