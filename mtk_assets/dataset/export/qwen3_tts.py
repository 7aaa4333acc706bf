"""The JSON Lines that Qwen3-TTS's fine-tuning script reads, and the reference recording that they name."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from mtk_assets.core.wording import counted
from mtk_assets.dataset.export.clips import make_clips
from mtk_assets.dataset.export.survey import Survey
from mtk_assets.dataset.export.writer import ReadSample, Sample, Writer
from mtk_assets.dataset.format import Info
from mtk_assets.dataset.spelling import Spelling
from mtk_assets.errors import InputError
from mtk_assets.models.qwen3.spec import QWEN3
from mtk_assets.tables.format import Stored

STREAM, CODEBOOKS = QWEN3.section, QWEN3.max_codebooks
FRAME_RATE = 12.5
REF_RATE = 24_000  # the trainer asserts it
# The speaker encoder mirrors four mel frames of 256 samples at each end, so it needs five.
SHORTEST_REF, LONGEST_REF = 5 * 256, 600 * REF_RATE
POSITIONS, FRAMING = 32_768, 11  # the model's, and how many of them the trainer fills around a text and its frames
CONTROL_TOKEN = re.compile(r"<\|\w+\|>|<tts_\w+>")  # the trainer's text tokenizer would obey one


class Qwen3TtsWriter(Writer):
    """The trainer checks nothing, so all that it would crash on or learn wrongly is refused here."""

    suffix, sharded = ".jsonl", False

    def __init__(self, survey: Survey, spelling: Spelling, link: Path) -> None:
        super().__init__(survey.settings, spelling)
        _require_codes(survey, spelling)
        if not self.settings.ref_audio:
            way_out = "Give --ref-audio FILE, or set training.ref_audio: a few seconds of the voice to learn."
            raise InputError("--format qwen3-tts", f"needs a reference recording. {way_out}")
        self.reference = _reference_wav(self.settings.ref_audio)
        _require_usable_clips(survey)
        # The trainer opens this path at every step, from its own working folder. The digest is in the name so that a
        # later export cannot change the voice of a run that is under way.
        self.reference_path = link / f"ref-{Stored.of(self.reference).sha256[:12]}.wav"
        self.identity = {"ref_audio": str(self.reference_path)}

    def write(self, shard: Path, samples: list[Sample]) -> None:
        with shard.open("a", encoding="ascii") as file:  # the trainer reads it in the locale's encoding
            for _, _, window in samples:
                row = {
                    "audio": window.source,
                    "text": window.text.strip(),
                    "ref_audio": str(self.reference_path),
                    "audio_codes": window.ids[STREAM].tolist(),
                } | ({"stand_in": True} if window.stand_in else {})
                file.write(json.dumps(row, separators=(",", ":")) + "\n")

    def finish(self, folder: Path, info: Info) -> None:
        (folder / self.reference_path.name).write_bytes(self.reference)

    def read_back(self, folder: Path, shards: list[str]) -> Iterator[ReadSample]:
        for shard in shards:
            with (folder / shard).open(encoding="ascii") as file:
                for line in file:
                    yield None, {STREAM: self.spelling.numbers(STREAM, np.array(json.loads(line)["audio_codes"]))}


def _require_codes(survey: Survey, spelling: Spelling) -> None:
    for table in (partition.table for partition in survey.partitions):
        if table.stream != STREAM:
            cause = f"is a {table.spec.name} table, but Qwen3-TTS trains only on the ids of its own tokenizer."
            raise InputError(table.location, f"{cause} Make a table with `mtk {QWEN3.name} tokenize`.")
    if spelling.codebooks.get(STREAM) != CODEBOOKS:
        raise InputError("--codebooks", f"cannot be used here, since Qwen3-TTS trains on all {CODEBOOKS}.")


def _require_usable_clips(survey: Survey) -> None:
    """One message names every kind of fault, with how many sources have it and the first of them."""
    if not survey.settings.text:
        raise InputError("--no-text", "cannot be used here, since Qwen3-TTS learns to speak each line's text.")
    counts, first, total = Counter[str](), dict[str, str](), 0
    for number in range(len(survey.partitions)):
        for clip in make_clips(survey.entries(number), survey.settings, survey.columns, Counter()):
            total += 1
            if fault := _fault(clip.record.text.strip(), clip.record.measured.get("seconds") or 0):
                counts[fault] += 1
                first.setdefault(fault, clip.first.name)
    if counts:
        sources = counted(total, "source", ",")
        lines = [f"{first[fault]} ({count:,} of {sources}) {fault}" for fault, count in counts.items()]
        raise InputError("--format qwen3-tts", "\n".join(["the trainer cannot take these sources.", *lines]))


def _fault(text: str, seconds: float) -> str | None:
    if not text:
        return "has no text. Add texts and tokenize again, or leave them out: --where \"text <> ''\"."
    if CONTROL_TOKEN.search(text):
        return "has a control token such as <|im_end|> in its text. Fix it and tokenize again, or use --where."
    if math.ceil(seconds * FRAME_RATE) + len(text.encode()) + FRAMING > POSITIONS:
        return "exceeds the model's length, with its text. Cut it with `mtk segment`, or leave it out with --where."
    return None


def _reference_wav(file: Path) -> bytes:
    """The mean of the channels at 24 kHz, as upstream would read and resample it."""
    from mtk_assets.media.audio import read_audio
    from mtk_assets.media.resample import resample_like_librosa  # imports torch

    parts, length = [], 0
    for block in resample_like_librosa(read_audio(file, channel="mix"), REF_RATE):
        parts.append(block.samples)
        if (length := length + len(block.samples)) > LONGEST_REF:
            raise InputError(file, f"is over {LONGEST_REF // REF_RATE} s. Give a few seconds of the voice.")
    samples = np.concatenate(parts)
    if length < SHORTEST_REF or not samples.any():
        cause = "is silent" if length >= SHORTEST_REF else "is too short for the trainer's speaker encoder"
        raise InputError(file, f"{cause}. Give a few seconds of the voice.")
    # Integers, since a float WAV holds the time at which it was written.
    soundfile.write(wav := io.BytesIO(), samples.clip(-1, 1), REF_RATE, "PCM_24", format="WAV")
    return wav.getvalue()
