"""Write this folder's corpora with the libraries that users' corpora come from."""

import os
from pathlib import Path

import datasets
import lhotse
import numpy as np
import soundfile
import webdataset

from tests.support.clips import tone
from tests.support.layouts import RATE, UTTERANCES

os.chdir(Path(__file__).parent)
for folder in ("loose", "webdataset", "parquet"):
    os.makedirs(folder, exist_ok=True)

long = np.zeros((2 * RATE, 2), np.int16)
for seed, each in enumerate(UTTERANCES):
    samples = (tone(each.duration, RATE, seed) * 2**15).astype(np.int16)
    long[round(each.offset * RATE) :][: len(samples), each.channel] = samples
    soundfile.write(f"loose/{each.id}.flac", samples, RATE)
    Path(f"loose/{each.id}.txt").write_text(each.text)
soundfile.write("long.flac", long, RATE)

with webdataset.ShardWriter("webdataset/shard-%06d.tar", maxcount=2, mtime=0, user="", group="") as shards:
    for each in UTTERANCES:
        flac = Path(f"loose/{each.id}.flac").read_bytes()
        shards.write({"__key__": each.id, "flac": flac, "json": each.columns})

audio = [{"bytes": Path(f"loose/{each.id}.flac").read_bytes(), "path": f"{each.id}.flac"} for each in UTTERANCES]
rows = datasets.Dataset.from_list([{"audio": a, **each.columns} for a, each in zip(audio, UTTERANCES, strict=True)])
rows = rows.cast_column("audio", datasets.Audio(decode=False))
for number in range(2):
    rows.shard(2, number, contiguous=True).to_parquet(f"parquet/train-{number:05d}-of-00002.parquet")

recording = lhotse.Recording.from_file("long.flac")
supervisions = [
    lhotse.SupervisionSegment(
        each.id, recording.id, each.offset, each.duration, each.channel, each.text, each.language, each.speaker
    )
    for each in UTTERANCES
]
whole = lhotse.CutSet.from_manifests(lhotse.RecordingSet([recording]), lhotse.SupervisionSet(supervisions))
cuts = whole.trim_to_supervisions(keep_overlapping=False).to_eager()
cuts.to_file("cuts.jsonl.gz")

piped = lhotse.Recording("piped", [lhotse.AudioSource("command", [0], "touch ran")], RATE, RATE, 1.0).to_cut()
odd = [whole[0], cuts[0].mix(cuts[2]), cuts[0].pad(2.0), cuts[0].perturb_speed(1.1), piped]
lhotse.CutSet.from_cuts(odd).to_file("odd_cuts.jsonl.gz")
