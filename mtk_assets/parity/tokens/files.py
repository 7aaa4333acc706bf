"""Read the ids that another implementation wrote: one file of .npy, JSON or text, or a folder of such files."""

import json
import re
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np

from mtk_assets.core.files import decode_text
from mtk_assets.errors import InputError, brief
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.pipeline.reference_ids import INDEX
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.pipeline.token_text import from_text
from mtk_assets.tables.format import Recipe

MAX_FILE_BYTES = 64 << 20
KEYS = ("ids", "tokens", "codes")
# From a spreadsheet: an error would pass for a comment, and a number with a no-break space in it for two ids.
_NOT_AN_ID = re.compile(r"#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!)|\b[0-9]{1,3}[\xa0\u202f][0-9]{3}\b")

SUFFIXES = (".json", ".npy", ".txt", ".csv")


class IdFile(NamedTuple):
    parts: list[np.ndarray]  # int64, in the file's own shapes. There are several only if the file marks them.
    tokenizer: str | None = None  # whose tokens it is written in, such as <cosmos_7>
    checkpoint: str | None = None  # the digest of the weights that made it, if it says
    wrong_grid: str | None = None  # the grid that it states, if its ids do not fill that


def read_ids(file: Path, generated: TokenizerSpec | None = None, codebooks: int | None = None) -> IdFile:
    """Read a file of ids in any supported format. Negative numbers are allowed, since ports pad with them.

    Tokens of `generated` are read as a language model's output: its whole frames of `codebooks` are kept.
    """
    with file.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(file, f"is over {MAX_FILE_BYTES >> 20} MiB. Give so many ids as a table.")
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return IdFile([_from_npy(file)])
    text = decode_text(data, file).strip()
    if generated and generated.spelling.pattern.partition("{}")[0] in text:
        return IdFile([from_text(text, generated, codebooks, file)], generated.name)
    if text.startswith(("{", "[")):
        return _from_json(file, text)
    for spec in TOKENIZERS:
        if spec.read_text and (rows := spec.read_text(text, file)) is not None:
            return IdFile([ids.astype(np.int64) for ids in rows], spec.name)
        if spec.spelling.pattern.partition("{}")[0] in text:
            return IdFile(_from_tokens(file, text, spec), spec.name)
    return IdFile([_from_numbers(file, text)])


def as_frames(file: Path, read: IdFile, codebooks: int | None) -> np.ndarray:
    """A file's ids as (frames, codebooks). `codebooks` is for a flat list that has no grid."""
    parts, spelled = read.parts, read.tokenizer
    if read.wrong_grid:
        raise InputError(file, f"says that its grid is {read.wrong_grid}, but holds {sum(p.size for p in parts)} ids.")
    if len({part.shape[1:] for part in parts}) > 1 or (parts[1:] and parts[0].ndim == 1 and not spelled):
        raise InputError(file, "has frames of unequal length.")
    ids = np.concatenate(parts)
    refuse_negative(file, ids.ravel())
    if ids.ndim == 2:
        return ids
    if ids.ndim > 2:
        raise InputError(file, f"has shape {list(ids.shape)}, not [frames, codebooks].")
    if not codebooks:
        raise InputError(file, 'has no "grid" that says how many ids make a frame. Give --codebooks.')
    if len(ids) % codebooks:
        raise InputError(file, f"has {len(ids)} ids, which do not fill frames of {codebooks}.")
    return ids.reshape(-1, codebooks)


def refuse_negative(subject: object, ids: np.ndarray) -> None:
    if len(negative := np.flatnonzero(ids < 0)):
        raise InputError(subject, f"has {ids[negative[0]]} at position {negative[0]}, which is not an id.")


def _from_npy(file: Path) -> np.ndarray:
    try:
        values = np.lib.format.open_memmap(file, mode="r")  # never unpickles, and trusts no size in the header
    except Exception as error:  # a damaged header fails in the tokenizer, the parser or mmap, each with its own class
        raise InputError(file, f"is not a whole .npy file of numbers ({brief(error)}).") from None
    if values.dtype.kind not in "iuf":
        raise InputError(file, f"holds {values.dtype} values, not ids.")
    return _as_ids(file, values)


def _from_json(file: Path, text: str) -> IdFile:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(file, f"is not valid JSON: {brief(error)}.") from None
    fields = value if isinstance(value, dict) else {"ids": value}
    keys = [key for key in KEYS if isinstance(fields.get(key), list)]
    if len(keys) > 1 and keys[0] != "ids":
        raise InputError(file, f'has both "{keys[0]}" and "{keys[1]}". Keep the one to compare.')
    if not keys or not (listed := fields[keys[0]]):
        raise InputError(file, 'holds no ids. It should read {"ids": [...]} or {"tokens": [...]}, or be a list.')
    ragged = all(isinstance(part, list) for part in listed) and len(set(map(len, listed))) > 1
    parts = [_from_lists(file, part) for part in (listed if ragged else [listed])]
    size = sum(part.size for part in parts)
    if fields.get("count", size) != size:
        raise InputError(file, f"says that its count is {json.dumps(fields['count'])[:40]}, but holds {size} ids.")
    wrong_grid = None
    match fields.get("grid"):
        case [int(frames), int(codebooks)] if frames > 0 and frames * codebooks == size and not ragged:
            parts = [parts[0].reshape(frames, codebooks)]
        case [_, _] as grid:
            wrong_grid = json.dumps(grid)[:40]
    named = fields.get("checkpoint")
    return IdFile(parts, checkpoint=named if re.fullmatch("[0-9a-f]{64}", str(named)) else None, wrong_grid=wrong_grid)


def _from_lists(file: Path, values: list[Any]) -> np.ndarray:
    shape = [len(values)]
    while len(shape) < 8 and values and all(isinstance(inner, list) for inner in values):
        if len(set(map(len, values))) > 1:
            raise InputError(file, "has inner lists of unequal length.")
        shape.append(len(values[0]))
        values = [one for inner in values for one in inner]
    for position, one in enumerate(values):
        if type(one) not in (int, float) or not abs(one) < 2**31:
            shown = "a list" if isinstance(one, list) else "an object" if isinstance(one, dict) else json.dumps(one)
            raise InputError(file, f"has {shown[:40]} at position {position}, which is not an id.")
    return _as_ids(file, np.reshape(values, shape))


def _from_tokens(file: Path, text: str, spec: TokenizerSpec) -> list[np.ndarray]:
    """Each pair of markers encloses a part. Without them, all the tokens are one."""
    pattern, begin, end = spec.spelling
    token = re.compile("([0-9]{1,9})".join(map(re.escape, pattern.split("{}"))))
    if text.count(begin) > text.count(end):
        raise InputError(file, f"is cut off: a {begin} has no {end}.")
    parts = []
    for part in text.replace(begin, end).split(end):
        if stray := token.sub(" ", part).replace(",", " ").split(maxsplit=1):
            raise InputError(file, f"has {stray[0][:30]!r}, which is not a token like {pattern.format('N')}.")
        if numbers := token.findall(part):
            parts.append(np.array(numbers, np.int64))
    # A tokenizer with several codebooks numbers them one after another, and they have one size whatever the weights.
    size = getattr(resolve_name(spec.model), "codebook_size", None)
    return [_by_codebook(file, part, size) for part in parts] if isinstance(size, int) else parts


def _by_codebook(file: Path, numbers: np.ndarray, size: int) -> np.ndarray:
    books, ids = np.divmod(numbers, size)
    count = int(books.max()) + 1
    if len(ids) % count or (books != np.arange(len(ids)) % count).any():
        raise InputError(file, f"does not go through its {count} codebooks in order, a whole frame at a time.")
    return ids.reshape(-1, count)


def _from_numbers(file: Path, text: str) -> np.ndarray:
    """Numbers between commas, semicolons or spaces. If all lines have the same length, they are the first axis."""
    if found := _NOT_AN_ID.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(file, f"has {found[0]!r} in line {line}, where a plain number should be.")
    text = re.sub(r'"([0-9.-]+)"', r" \1 ", text)
    numbered = {n: kept for n, line in enumerate(text.splitlines(), 1) if (kept := line.partition("#")[0].strip())}
    _refuse_empty_cells(file, numbered)
    lines = [words for line in numbered.values() if (words := re.findall(r"[^\s,;]+", line))]
    values = []
    for word in (word for words in lines for word in words):
        try:
            values.append(float(word))
        except ValueError:
            spellings = ", ".join(spec.spelling.pattern.format("N") for spec in TOKENIZERS)
            raise InputError(file, f"has {word[:30]!r}, which is neither a number nor one of {spellings}.") from None
    table = len(lines) > 1 and len(lines[0]) > 1 and len(set(map(len, lines))) == 1
    return _as_ids(file, np.reshape(values, (len(lines), -1) if table else -1))


def _refuse_empty_cells(file: Path, lines: dict[int, str]) -> None:
    """Skipping an empty cell would shift the ids after it. A line may end in a comma, unless it is a row of a table."""
    table = len({line.count(",") + line.count(";") for line in lines.values()}) == 1
    table = table and any(line[-1] not in ",;" for line in lines.values())
    empty = None
    for number, line in lines.items():
        for column, cell in enumerate(re.split("[,;]", line[:-1] if line[-1] in ",;" and not table else line), 1):
            if not cell.strip():
                empty = empty or f"line {number}, column {column}"
            elif empty:
                raise InputError(file, f"has an empty cell at {empty}, where an id should be.")


def _as_ids(file: Path, values: np.ndarray) -> np.ndarray:
    """Whole numbers as int64. A leading batch axis of size one is dropped."""
    if not values.size:
        raise InputError(file, "holds no ids.")
    flat = values.ravel().astype(np.float64)
    if len(wrong := np.flatnonzero(~(np.abs(flat) < 2**31) | (flat != flat.round()))):
        raise InputError(file, f"has {flat[wrong[0]]:g} at position {wrong[0]}, which is not an id.")
    ids = flat.astype(np.int64).reshape(values.shape or 1)
    return ids[0] if ids.ndim > 2 and len(ids) == 1 else ids


class IdFolder:
    def __init__(self, root: Path) -> None:
        self.label, self.recipe = str(root), reference_recipe(root)
        root = root / "ids" if self.recipe and (root / INDEX).is_file() else root
        self.sources: dict[str, list[Path]] = {}  # by the source's name, with or without its suffix
        for file in sorted(root.rglob("*")):
            name = file.relative_to(root)
            if file.suffix.lower() in SUFFIXES and not any(part[0] == "." for part in name.parts) and file.is_file():
                self.sources.setdefault(name.with_suffix("").as_posix(), []).append(file)

    def file(self, source: str) -> Path:
        first, *others = self.sources[source]
        if others:
            raise InputError(first, f"and {others[0].name} both hold the ids of {source}. Remove one.")
        return first


def reference_recipe(path: Path) -> Recipe | None:
    """The recipe of the reference-ids folder that `path` is, or lies in. A port may have an index of its own."""
    path = path.absolute()
    above_ids = [folder.parent for folder in (path, *path.parents) if folder.name == "ids"]
    for index in (folder / INDEX for folder in (path, *above_ids)):
        if index.is_file() and index.with_name("ids").is_dir():
            try:
                fields = json.loads(index.read_bytes())
            except (ValueError, RecursionError):
                continue
            if not (isinstance(fields, dict) and fields.keys() >= {"recipe", "sources", "digest"}):
                continue
            try:
                return Recipe.model_validate(fields["recipe"])
            except ValueError as error:
                raise InputError(index, f"is not the index of a folder of reference ids ({brief(error)}).") from None
    return None


def pair_names(ours: list[str], theirs: list[str]) -> dict[str, str]:
    """Pair equal names, and then talk.wav with talk if no other source could be meant."""
    pairs = {name: name for name in set(ours) & set(theirs)}
    for names, others, flipped in ((ours, set(theirs), False), (theirs, set(ours), True)):
        stems: dict[str, list[str]] = {}
        for name in set(names) - others:
            stems.setdefault(name.removesuffix(PurePosixPath(name).suffix), []).append(name)
        for stem, (name, *rivals) in stems.items():
            if stem in others and stem not in pairs and not rivals:
                pairs |= {stem: name} if flipped else {name: stem}
    return dict(sorted(pairs.items()))
