"""Find the manifests among a corpus's other files, and the transcripts that no reader here can use."""

import codecs
import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from mtk_assets.core.files import File, parent, read_head
from mtk_assets.errors import InputError
from mtk_assets.sources.findings import Findings, check_rows
from mtk_assets.sources.join import Manifest, is_metadata, shard_number
from mtk_assets.sources.layouts import parquet
from mtk_assets.sources.layouts.delimited import find_header, list_separator
from mtk_assets.sources.layouts.fields import KEY_COLUMNS, PATH_COLUMNS
from mtk_assets.sources.layouts.manifest import BY_RECIPE, Opener, open_regular, read_manifest, split_of
from mtk_assets.sources.names import AUDIO, COLUMNAR, LISTS, MANIFESTS, VIDEO, split
from mtk_assets.sources.source import Modality, ReadOptions
from mtk_assets.sources.texts import PROSE, plain_name, text_columns, without_suffix

HEAD_BYTES = 4096
MOST_ALIKE = 20  # files of one suffix in a folder. Of more, the first stands for all, and the others are not opened.
MOST_SUSPECTS = 200  # files that are opened to see whether they hold transcripts

TRANSCRIPTS = frozenset(".ass .cha .ctm .eaf .lab .srt .ssa .stm .textgrid .trn .trs .vtt .wrd".split())
_NAMED_FOR_TEXT = re.compile("transcri|(?<![a-z])(trans|texts?|prompts?|sentences?|metadata)(?![a-z])", re.IGNORECASE)
_ABOUT_THE_CORPUS = re.compile("readme|licen[cs]e|credit|attribution|copying|notice|changelog|^sources", re.IGNORECASE)
_MEDIA_NAME = re.compile(r"\w\.({})\b".format("|".join(suffix[1:] for suffix in AUDIO | VIDEO)), re.IGNORECASE)
_JSON_TEXT = re.compile(r'"\w*(?:text|transcri|sentence|label|caption|words)\w*"\s*:\s*\[?\s*"([^"]*)', re.IGNORECASE)
_SPAN_COLUMNS = re.compile(r"\b(offset|end|end_time)\b", re.IGNORECASE)

Head = Callable[[str], bytes]  # a file's first bytes, by its name


def may_hold_text(name: str) -> bool:
    return name.lower().endswith(MANIFESTS + LISTS) or split(name)[1] in ("", ".data", ".xml")


def head_of(files: Mapping[str, File], name: str) -> bytes:
    file = files[name]
    with suppress(InputError, PermissionError):
        file.require_regular()
        return read_head(file.location, HEAD_BYTES)
    return b""


def find_manifests(names: Iterable[str], stems: Collection[str], head: Head, options: ReadOptions) -> list[str]:
    """Those of `names` that are manifests. `stems` are the media's, whose own files these are not."""
    alike, found = defaultdict(list), []
    for name in names:
        folder, slash, base = name.rpartition("/")
        is_other = (
            folder + slash + base.partition(".")[0] in stems or ".trans." in base or _ABOUT_THE_CORPUS.search(base)
        )
        if is_metadata(name):
            found.append(name)
        elif name.lower().endswith(MANIFESTS + LISTS) and not is_other:
            alike[folder, split(name)[1]].append(name)
    for group in alike.values():
        if len(group) <= MOST_ALIKE:
            found += [name for name in group if _is_manifest(name, _text_of(name, head), options)]
        elif shard_number(group[0]) is not None and _is_manifest(group[0], _text_of(group[0], head), options):
            found += group
    # Either of Lhotse's pair gives the same rows.
    return sorted(set(found) - {name.replace("supervisions", "recordings") for name in found if "supervisions" in name})


def read_found(
    name: str, file: File, modality: Modality, options: ReadOptions, findings: Findings, opener: Opener = open_regular
) -> Manifest:
    """A fault that may have hidden segments is raised, since whole files would be tokenized in their place."""
    where, rows = file.location, []
    try:
        if file.has_suffix(COLUMNAR):
            rows = parquet.index(file, modality, options.media_column)
            for row in rows if (own := split_of(where)) else ():
                row.columns.setdefault("split", own)
        else:
            rows = read_manifest(where, modality, options, opener)
        check_rows(where, rows, is_metadata(where), options.text_column, findings)
    except (InputError, PermissionError) as error:
        fault = error if isinstance(error, InputError) else InputError(where, f"cannot be read: {error.strerror}.")
        if is_metadata(where) and _SPAN_COLUMNS.search(
            _text_of(name, partial(head_of, {name: file})).partition("\n")[0]
        ):
            raise InputError(fault.subject, f"{fault.cause} Its segments cannot be read without it.") from None
        findings.unused = findings.unused or str(fault)
        if is_metadata(where):
            findings.faults.append(fault)
        else:
            findings.warnings.append(str(fault))
    return Manifest(name, where, rows)


@lru_cache(8)
def read_beside(file: File, name: str, modality: Modality, options: ReadOptions) -> tuple[Manifest, Findings]:
    """A manifest beside some tars. A worker reads it once for all of them."""
    findings = Findings()
    return replace(read_found(name, file, modality, options, findings), is_shared=True), findings


def manifests_by_shard(shards: list[File], manifests: list[File], root: str) -> dict[File, list[File]]:
    """The manifests that may name each tar's members.

    A manifest serves the tars under the nearest folder that has any. Where each tar has one with its own name or
    number, it takes only that, so that a new tar with its manifest changes nothing for the others.
    """
    under = defaultdict(list)
    for shard in shards:
        for folder in _folders_up(shard.folder, root):
            under[folder].append(shard)
    series = defaultdict(list)
    for file in manifests:
        scope = next((folder for folder in _folders_up(file.folder, root) if folder in under), "")
        series[scope, file.folder].append(file)
    own, shared = defaultdict[File, list[File]](list), defaultdict[File, list[File]](list)
    for (scope, _), files in series.items():
        by_name, by_number = defaultdict(list), defaultdict(list)
        for file in files:
            by_name[_bare(file)].append(file)
            by_number[shard_number(file.name)].append(file)
        by_number.pop(None, None)
        pairs = {
            shard: by_name.get(_bare(shard)) or by_number.get(shard_number(shard.name), []) for shard in under[scope]
        }
        are_paired = all(pairs.values())
        for shard, paired in pairs.items():
            if not are_paired:
                shared[shard] += files
            elif shard.name.startswith("recording.") or not paired[0].name.startswith("cuts."):
                own[shard] += paired
            else:  # Lhotse Shar's other tars have other audio under the same ids
                own[shard] += []
    return {shard: own.get(shard, shared[shard]) for shard in shards}


def unused_transcripts(names: Iterable[str], sources: Collection[str], head: Head, place: str) -> str:
    """Says which of `names`, which no source has used, plainly holds transcripts. Empty if none does."""
    stems = {posixpath.basename(without_suffix(source)) for source in sources}
    keys = {stem.partition(".")[0] for stem in stems}
    names = [name for name in names if not _ABOUT_THE_CORPUS.search(posixpath.basename(name))]
    named = [name for name in names if posixpath.basename(name).partition(".")[0] in keys]
    if (texts := [name for name in named if split(name)[1] == ".txt"]) and 2 * len(texts) >= len(keys):
        return (
            f"{place}/{texts[0]}: is named like some media, but belongs to no one file. Put each text beside its media "
            "as NAME.txt. In a tar whose samples have several media, choose one with --media-column, as in target.wav."
        )
    way_out = f"If it is a list of media and their texts, give it as SOURCE, or make a manifest of it. {BY_RECIPE}"
    found = next((name for name in names if split(name)[1] in TRANSCRIPTS), None)
    suspects = sorted(set(filter(may_hold_text, names)) - set(named), key=lambda name: (name.count("/"), name))
    ids = {stem for stem in stems if len(stem) > 3 and not stem.isalpha()}
    found = found or next((n for n in suspects[:MOST_SUSPECTS] if _has_transcripts(n, _text_of(n, head), ids)), None)
    return f"{place}/{found}: seems to hold transcripts, in a form that mtk does not read. {way_out}" if found else ""


def _has_transcripts(name: str, text: str, ids: set[str]) -> bool:
    if re.match(r"\s*[\[{]", text):
        return bool(_MEDIA_NAME.search(text)) and any(map(PROSE.search, _JSON_TEXT.findall(text)))
    lines = [line for line in text.split("\n") if PROSE.search(line)]
    keyed = [line for line in lines if _MEDIA_NAME.search(line) or not ids.isdisjoint(re.findall(r"[\w-]+", line))]
    return 3 * len(keyed) > text.count("\n") or (name.endswith(".txt") and "transcri" in name.lower() and bool(lines))


def _is_manifest(name: str, text: str, options: ReadOptions) -> bool:
    """By its first bytes. What cannot be told from a list of speakers or labels is none."""
    if re.match(r"\s*[\[{]", text):
        keys = tuple(re.findall(r'"([^"\n]{1,40})"\s*:', text))
        names = set(map(plain_name, keys))
        is_known = names & {"audio_filepath", "supervisions"} or {"recording_id", "start"} <= names
        has_key = names & {*PATH_COLUMNS, *KEY_COLUMNS, plain_name(options.media_column or "id")}
        return bool(is_known or (has_key and text_columns(keys, options.text_column)))
    lines = [line for line in text.split("\n")[: -1 if len(text) > HEAD_BYTES // 2 else None] if line.strip()]
    if found := find_header(lines, options):
        return bool(text_columns(tuple(found[2]), options.text_column))
    if not lines or name.endswith(".scp") or not any(map(PROSE.search, lines)):
        return bool(lines) and "transcri" in posixpath.basename(name).lower()
    return list_separator(lines) == "|" or bool(_NAMED_FOR_TEXT.search(posixpath.basename(name)))


def _text_of(name: str, head: Head) -> str:
    """Only to tell what kind of file it is, so bytes that are no text are passed over."""
    data = head(name)
    if name.lower().endswith(".gz"):
        try:
            data = zlib.decompressobj(31).decompress(data, 4 * HEAD_BYTES)
        except zlib.error:
            return ""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return re.sub("\r\n?", "\n", data.decode(encoding, errors="ignore")).replace("\0", "")


def _bare(file: File) -> str:
    return re.sub(r"(\.[a-z]+|\.bz2)+$", "", file.name)


def _folders_up(folder: str, root: str) -> Iterator[str]:
    yield folder
    while folder.startswith(f"{root}/"):
        yield (folder := parent(folder))
