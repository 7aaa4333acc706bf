"""The same three utterances in each layout. tests/goldens/corpora has those that a library writes."""

import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.partitions import WHOLE
from mtk_assets.sources.source import ReadOptions

GOLDEN = Path(__file__).parents[1] / "goldens/corpora"
RATE = 22050


class Utterance(NamedTuple):
    id: str
    text: str
    speaker: str
    language: str
    offset: float  # in long.flac
    duration: float
    channel: int

    @property
    def flac(self):
        return (GOLDEN / f"loose/{self.id}.flac").read_bytes()

    @property
    def columns(self):
        return {"text": self.text, "speaker": self.speaker, "language": self.language, "dnsmos": 3 + self.offset}


UTTERANCES = [
    Utterance("19-198-0000", '"Wait for me, by the gate.', "19", "en", 0.1, 0.3, 0),
    Utterance("19-198-0001", "Der Kessel pfeift schön.", "19", "de", 0.52, 0.5, 1),
    Utterance("26-495-0000", 'I will not be long."', "26", "en", 1.237, 0.4, 0),
]


def scanned(root="in", share=WHOLE, store=None, **options):
    """A corpus's sources, as a run would see them."""
    partitions = Corpus(root, "audio", ReadOptions(**options)).chosen_partitions(store, share)
    return [source for partition in partitions for source in partition.scan(store).sources]


def put(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def jsonl(name, rows):
    data = "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows).encode()
    return put(name, gzip.compress(data) if name.endswith(".gz") else data)


def tar(name, members, mode="w"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(name, mode) as packed:
        for member, content in members.items() if isinstance(members, dict) else members:
            data = content if isinstance(content, bytes) else content.encode()
            (entry := tarfile.TarInfo(member)).size = len(data)
            packed.addfile(entry, io.BytesIO(data))
    return Path(name)


def _golden(*names):
    for name in names:
        (shutil.copytree if (GOLDEN / name).is_dir() else shutil.copy)(GOLDEN / name, f"in/{name}")
    return f"in/{names[0]}"


def _files(media, text=None, content=lambda each: each.text):
    for each in UTTERANCES:
        put(f"in/{media.format(each.id)}", each.flac)
        if text:
            put(f"in/{text.format(each.id)}", content(each))
    return "in"


def _nemo():
    _files("audio/{}.flac")
    rows = [{"audio_filepath": f"in/audio/{u.id}.flac", "duration": u.duration - 0.04} | u.columns for u in UTTERANCES]
    return jsonl("in/manifest.json", rows)


def _segments(name, row):
    """Of a file with the three on one channel."""
    samples, _ = soundfile.read(GOLDEN / "long.flac", dtype="int16")
    soundfile.write("in/long.flac", samples.sum(axis=1, dtype="int16"), RATE)
    return jsonl(name, [row(each) | each.columns for each in UTTERANCES])


def _common_voice():
    _files("clips/{}.flac")
    rows = "".join(f"{each.speaker}\t{each.id}.flac\t{each.text}\n" for each in UTTERANCES)
    return put("in/validated.tsv", "client_id\tpath\tsentence\n" + rows)


def _ljspeech():
    _files("wavs/{}.wav")
    return put("in/metadata.csv", "".join(f"{each.id}|{each.text}|spelled out\n" for each in UTTERANCES))


def _librispeech():
    members = {}
    for each in UTTERANCES:
        speaker, chapter, _ = each.id.split("-")
        members[f"dev/{speaker}/{chapter}/{each.id}.flac"] = each.flac
        name = f"dev/{speaker}/{chapter}/{speaker}-{chapter}.trans.txt"
        members[name] = members.get(name, "") + f"{each.id} {each.text}\n"
    return members


def _unpacked(members):
    for name, content in members.items():
        put(f"in/{name}", content)
    return "in"


def _binary_column():
    pq.write_table(pa.Table.from_pylist([{"flac": u.flac, **u.columns} for u in UTTERANCES]), "in/a.parquet", 2)
    return "in/a.parquet"


def _own_columns():
    _files("{}.flac")
    return jsonl("in/list.jsonl", [{"Recording": f"{each.id}.flac", "Words": each.text} for each in UTTERANCES])


# Each writes under `in`, and returns the CORPUS.
LAYOUTS = {
    "WebDataset": lambda: _golden("webdataset"),
    "WebDataset by a glob": lambda: _golden("webdataset") + "/*.tar",
    "WebDataset by a range": lambda: _golden("webdataset") + "/shard-{000000..000001}.tar",
    "WebDataset with KEY.txt": lambda: tar(
        "in/a.tar", [part for u in UTTERANCES for part in [(f"{u.id}.audio.flac", u.flac), (f"{u.id}.txt", u.text)]]
    ),
    "unpacked WebDataset": lambda: _files("{}.flac", "{}.json", lambda each: json.dumps(each.columns)),
    "Parquet": lambda: _golden("parquet"),
    "Parquet with a binary column": _binary_column,
    "NeMo": _nemo,
    "NeMo by its folder": lambda: _nemo().parent,
    "NeMo segments": lambda: _segments(
        "in/manifest.jsonl", lambda u: {"audio_filepath": "long.flac", "offset": u.offset, "duration": u.duration}
    ),
    "Lhotse": lambda: _golden("cuts.jsonl.gz", "long.flac"),
    "Common Voice": _common_voice,
    "Common Voice by its folder": lambda: _common_voice().parent,
    "LJSpeech": _ljspeech,
    "LJSpeech by its folder": lambda: _ljspeech().parent,
    "Hugging Face segments": lambda: (
        _segments(
            "in/metadata.jsonl", lambda u: {"file_name": "long.flac", "start": u.offset, "end": u.offset + u.duration}
        ).parent
    ),
    "LibriSpeech": lambda: _unpacked(_librispeech()),
    "LibriSpeech as downloaded": lambda: tar("in/dev.tar.gz", _librispeech(), "w:gz"),
    "LibriTTS": lambda: _files("{}.wav", "{}.normalized.txt"),
    "own columns": _own_columns,
}
OPTIONS = {"own columns": {"media_column": "recording", "text_column": "words"}}


def write_layout(name):
    Path("in").mkdir(exist_ok=True)
    return str(LAYOUTS[name]())
