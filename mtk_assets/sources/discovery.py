"""Look through a corpus's other files for manifests, and for transcripts in a form that mtk does not read.

A file is judged by its name and a preview of its first 4 KB. Nothing here reads one whole.
"""

import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

import webencodings

from mtk_assets.core.files import File, read_head
from mtk_assets.errors import InputError
from mtk_assets.sources.layouts.delimited import find_header, list_separator
from mtk_assets.sources.layouts.fields import KEY_COLUMNS, PATH_COLUMNS
from mtk_assets.sources.layouts.manifest import BY_RECIPE
from mtk_assets.sources.names import (
    MEDIA,
    MEDIA_SUFFIX,
    SIDECARS,
    has_manifest_suffix,
    is_metadata,
    may_hold_text,
    split,
    without_suffix,
)
from mtk_assets.sources.source import Modality, ReadOptions
from mtk_assets.sources.splits import LIKE_SPLIT_COLUMN, SPLIT_COLUMN, split_word
from mtk_assets.sources.texts import JSON_TEXT, ONE_TEXT, SENTENCE, plain_name, text_columns

PREVIEW_BYTES = 4096
MOST_SIMILAR = 20  # If more files than this have one suffix, the first is previewed for all.
MOST_SUSPECTS = 200  # files that are previewed in the search for unused transcripts

TRANSCRIPT_SUFFIXES = frozenset(".ass .cha .ctm .eaf .lab .srt .ssa .stm .textgrid .trn .trs .vtt .wrd".split())
_NAMED_FOR_TEXT = re.compile("(?<![a-z])(trans|texts?|prompts?|sentences?|metadata)(?![a-z])", re.IGNORECASE)
# These files may list the media too, but they say who recorded or spoke them.
_ABOUT_THE_CORPUS = re.compile(
    r"(readme.*|licen[cs]e.*|credits?|attributions?|copying|notice|changelog|sources|speakers?|utt2\w+)(\.\w+)*",
    re.IGNORECASE,
)
_DOCUMENT = re.compile(r"(.*transcri.*|metadata|texts?|sentences|prompts)\.(xlsx?|ods|docx?|odt|rtf)", re.IGNORECASE)
_KEY_ALONE = re.compile(rf"(?:[\w./\\-]+|[^\t|]*{MEDIA_SUFFIX})(?: [0-9]+)?")  # or with the number of its class
_JSON = re.compile(r"\s*[\[{]")
_JSON_SENTENCE = re.compile(r'"\w*(?:text|transcri|sentence|label|caption|words)\w*"\s*:\s*\[?\s*"([^"]*)', re.I)
_FIRST_CELL = re.compile(rf'"?([^,;|\t]*?{MEDIA_SUFFIX}|[^\s,;|"]+)"?([\s,;|].*)')  # and the rest of the line
_WORD = re.compile(r"(?<![\w./\\-])[^\W\d_]+(?![\w/\\]|[.-]\w)")  # not a part of a number, an id or a path

Preview = Callable[[str], str]  # the start of a file's text, given its name


def preview_text(name: str, data: bytes) -> str:
    """The text in a file's first bytes, or "" if the file is binary. Bytes that cannot be decoded are dropped."""
    if name.lower().endswith(".gz"):
        try:
            data = zlib.decompressobj(31).decompress(data, 4 * PREVIEW_BYTES)
        except zlib.error:
            return ""
    text = re.sub("\r\n?", "\n", webencodings.decode(data, "utf-8", errors="ignore")[0])
    # With a manifest's suffix, NUL bytes mean UTF-16 with no byte order mark. Reading the file will report that.
    return text.replace("\0", "") if "\0" not in text or has_manifest_suffix(name) else ""


def preview_file(files: Mapping[str, File], name: str) -> str:
    with suppress(InputError, PermissionError):
        files[name].require_regular()
        return preview_text(name, read_head(files[name].location, PREVIEW_BYTES))
    return ""


def find_manifests(names: Iterable[str], sources: Iterable[str], preview: Preview, options: ReadOptions) -> list[str]:
    """The manifests among `names`. `sources` are the names of the media around them."""
    stems, similar, found = set(map(without_suffix, sources)), defaultdict(list), []
    for name in names:
        folder, base = posixpath.split(name)
        is_beside_its_media, suffix = posixpath.join(folder, base.partition(".")[0]) in stems, split(name)[1]
        is_sidecar = ".trans." in base or (is_beside_its_media and suffix in SIDECARS)  # such as talk.info.json
        if is_metadata(name):
            found.append(name)
        elif may_hold_text(name) and not is_sidecar and not _ABOUT_THE_CORPUS.fullmatch(base):
            # Every folder may have its own lists. Other files, such as a.npy or a.csv, are counted over all folders.
            similar[folder if has_manifest_suffix(name) and not is_beside_its_media else None, suffix].append(name)
    for group in similar.values():
        if len(group) <= MOST_SIMILAR:
            found += [name for name in group if _is_manifest(name, preview(name), options)]
        elif _is_manifest(group[0], preview(group[0]), options):
            found += group
    # Lhotse's recordings are read together with their supervisions.
    return sorted(set(found) - {name.replace("supervisions", "recordings") for name in found if "supervisions" in name})


def _is_manifest(name: str, text: str, options: ReadOptions) -> bool:
    """A list that is separated by spaces or tabs may hold speakers or labels, so its name must say that it has text.

    A file needs no texts if it says which media are held out, by its name or in a column.
    """
    lines, base = _whole_lines(text), posixpath.basename(name)
    is_split = split_word(base) and not ("train" in base.lower() and split_word(base) not in ("train", "training"))
    split_columns = {SPLIT_COLUMN, *LIKE_SPLIT_COLUMN}
    if not has_manifest_suffix(name):  # A log has pipes too, but its lines do not start with a key.
        return 2 * sum(bool((cell := _FIRST_CELL.match(line)) and cell[2][0] == "|") for line in lines) > len(lines)
    if _JSON.match(text):
        keys = tuple(re.findall(r'"([^"\n]{1,40})"\s*:', text))
        names = set(map(plain_name, keys))
        is_nemo_or_lhotse = names & {"audio_filepath", "supervisions"} or {"recording_id", "start"} <= names
        names_media = names & {*PATH_COLUMNS, *KEY_COLUMNS, plain_name(options.media_column or "id")}
        if (is_split or names & split_columns) and names & {*PATH_COLUMNS}:
            return True
        return bool(is_nemo_or_lhotse or (names_media and text_columns(keys, options.text_column)))
    if header := find_header(lines, options):
        is_split = is_split or not split_columns.isdisjoint(map(plain_name, header.names))
        return bool(is_split or text_columns(tuple(header.names), options.text_column))
    if not lines or name.endswith(".scp"):
        return False
    if is_split and all(_KEY_ALONE.fullmatch(line.strip()) for line in lines):
        return True
    is_named_so = "transcri" in base.lower() or (_NAMED_FOR_TEXT.search(base) and any(map(SENTENCE.search, lines)))
    return list_separator(lines) == "|" or bool(is_named_so)


def find_unused_transcripts(
    names: Iterable[str], sources: Collection[str], preview: Preview, folder: str, modality: Modality
) -> str:
    """A message about the first of `names` that holds transcripts, or "". No source has used any of these files."""
    stems = {posixpath.basename(without_suffix(source)) for source in sources}
    keys, names = {stem.partition(".")[0] for stem in stems}, sorted(names)
    named_like_media = {name for name in names if posixpath.basename(name).partition(".")[0] in keys}
    texts = sorted(name for name in named_like_media if split(name)[1] == ".txt")
    if texts and 2 * len(texts) >= len(keys):
        return (
            f"{folder}/{texts[0]}: is named like some media, but belongs to no one file. Put each text beside its "
            "media as NAME.txt. In a tar whose samples have several media, choose one with --media-column target.wav."
        )
    texts = [name for name in names if split(name)[1] == ".txt" and _NAMED_FOR_TEXT.search(posixpath.basename(name))]
    if modality == "audio" and texts[1:] and 2 * len(texts) >= len(sources):  # such as 1/text.txt and 2/text.txt
        return f"{folder}/{texts[0]}: is not named like any media. {ONE_TEXT}"
    found = next((name for name in names if split(name)[1] in TRANSCRIPT_SUFFIXES or is_metadata(name)), None)
    suspects = sorted(filter(may_hold_text, names), key=lambda name: (not has_manifest_suffix(name), name.count("/")))
    found = found or next((name for name in names if _DOCUMENT.fullmatch(posixpath.basename(name))), None)
    for name in () if found else suspects[:MOST_SUSPECTS]:
        text = preview(name)
        if _has_text_field(text) if name in named_like_media else _lists_transcripts(name, text, stems, modality):
            found = name
            break
    way_out = f"If it is a list of media and their texts, give it as CORPUS, or make a manifest of it. {BY_RECIPE}"
    return f"{folder}/{found}: seems to hold transcripts, in a form that mtk does not read. {way_out}" if found else ""


def _has_text_field(text: str) -> bool:
    """For one recording's file, such as the talk.jsonl or talk.tsv that a speech recognizer wrote."""
    header = tuple(re.split(r'[,;|\t"]', text.partition("\n")[0]))
    return bool(JSON_TEXT.search(text) if _JSON.match(text) else header[1:] and text_columns(header, None))


def _lists_transcripts(name: str, text: str, stems: set[str], modality: Modality) -> bool:
    """Whether a file names the media, and has words beside the names."""

    def mentions_media(line: str) -> bool:
        ids = (word for word in re.findall(r"[\w-]+", line) if not word.isalpha() and len(word) > 3)
        return bool(re.search(rf"\w{MEDIA_SUFFIX}\b", line)) or not stems.isdisjoint(ids)

    lines = _whole_lines(text)
    if _ABOUT_THE_CORPUS.fullmatch(posixpath.basename(name)) and list_separator(lines) != "|":
        return False
    # A list with no header does not say what its words are. Beside a video, a word or two is taken for a label.
    words = _WORD if modality == "audio" else SENTENCE
    if _JSON.match(text):
        pairs = re.findall(r'"([^"\n]{1,200})"\s*:\s*"([^"]*)', text)
        if any(without_suffix(posixpath.basename(key)) in stems and words.search(value) for key, value in pairs):
            return True
        return mentions_media(text) and any(map(SENTENCE.search, _JSON_SENTENCE.findall(text)))
    is_foreign = lines[1:] and (not lines[0].isascii() or _has_text_field(lines[0]))  # a header, such as Datei;Text
    cell = _FIRST_CELL.match(lines[1] if is_foreign else "".join(lines[:1]))
    if cell and (cell[1] in stems or split(cell[1])[1] in MEDIA) and words.search(cell[2]):
        return True
    sentences = list(filter(SENTENCE.search, lines))
    is_named_so = name.endswith(".txt") and "transcri" in name.lower()
    return 3 * sum(map(mentions_media, sentences)) > len(lines) or (is_named_so and bool(sentences))


def _whole_lines(text: str) -> list[str]:
    """The lines that are not blank. The last line of a long preview may be cut off, and is left out."""
    return [line for line in text.split("\n")[: -1 if len(text) > PREVIEW_BYTES // 2 else None] if line.strip()]
