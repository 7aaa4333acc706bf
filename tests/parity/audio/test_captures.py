import json
import os
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from mtk_assets.core import digests
from mtk_assets.core.store import Store
from mtk_assets.parity.audio import codec_report
from mtk_assets.parity.audio.captures import BadFile, list_captures
from mtk_assets.parity.audio.codec_report import report_codec
from mtk_assets.parity.settings import ParitySettings

TERABYTE = 1 << 40  # as a sparse file, which takes no room
# It leaves 100 MiB beyond what the imports take.
CAPPED = """
import json, resource, sys
from pathlib import Path
from mtk_assets.models.qwen3.config import CodecConfig
from mtk_assets.parity.audio.captures import BadFile, list_captures, read_codes, read_seams, read_wav

cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (100 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
config, faults = CodecConfig.model_validate_json(sys.argv[1]), {}
for capture in list_captures(Path(), 1800):
    capture.digest()
    assert not read_seams(capture.chunk_log, 9, 1800)
    for read, file, *rest in ((read_codes, capture.codes, config, 1800), (read_wav, capture.client, 1800, 24000, 1920)):
        try:
            read(file, *rest)
        except BadFile as error:
            faults[file.name] = error.diagnosis.fault
print(json.dumps(faults))
"""


def npy_claiming(file, frames, size):
    with open(file, "wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<i8", "fortran_order": False, "shape": (frames, 16)})
        stream.truncate(size)


def wav_claiming(file, data_bytes, size, rate=24000, channels=1):
    soundfile.write(file, np.zeros((1, channels)), rate, "PCM_U8")
    with open(file, "r+b") as stream:
        stream.seek(40)
        stream.write(data_bytes.to_bytes(4, "little"))
        stream.truncate(size)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_files_past_the_limit_are_refused_under_a_memory_cap_whatever_their_headers_claim(codec):
    npy_claiming("client_0.codes.npy", TERABYTE // 256, TERABYTE)
    npy_claiming("client_1.codes.npy", 9, TERABYTE)
    npy_claiming("client_2.codes.npy", TERABYTE, 1000)
    wav_claiming("client_0.wav", 100, TERABYTE)
    wav_claiming("client_1.wav", 50_000_000, 50_000_044, rate=10**9)  # it claims to last 0.05 s
    wav_claiming("client_2.wav", 90_000_000, 90_000_044, channels=1000)
    soundfile.write("client_3.wav", np.zeros(9), 24000, format="FLAC")
    with open("client_3.wav", "r+b") as stream:  # its count of samples
        stream.seek(22)
        stream.write(b"\xff" * 4)
    with open("client_0.json", "wb") as stream:
        stream.truncate(TERABYTE)

    command = [sys.executable, "-c", CAPPED, codec.config.model_dump_json()]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    finally:
        for name in os.listdir():  # pytest keeps the folder, and a copy of it would not be sparse
            os.remove(name)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        **{f"client_{i}.codes.npy": f for i, f in enumerate(["over_limit", "over_limit", "bad_codes", "missing"])},
        **{f"client_{i}.wav": "over_limit" for i in range(4)},
    }
    assert "client_0.json: has 1,099,511,627,776 bytes" in done.stderr


def test_the_limit_is_a_flag_and_a_setting_and_a_stream_may_reach_it(mtk, model, captures, monkeypatch):
    flags = ["--dir", captures(0), "--model", model]  # 8 frames, or 0.64 s
    assert mtk("parity", "codec", *flags, "--max-capture-seconds", 0.64).code == 0

    monkeypatch.setenv("MTK_PARITY_MAX_CAPTURE_SECONDS", "0.6")
    for result, code in ((mtk("parity", "codec", *flags), 1), (mtk("parity", "chunking", *flags, "--stream", 0), 2)):
        assert result.code == code
        assert "client_0.codes.npy: has 8 frames (0.64 s), too many for a capture of 0.6 s" in result.err


def test_a_refusal_is_not_remembered_once_its_cause_is_gone(codec, captures, monkeypatch):
    def report(earlier, **settings):
        return report_codec(captures(0), codec, ParitySettings(**settings), Store("out"), earlier)

    def failing_disk(file, *_):
        raise BadFile(file, "unreadable", "cannot be read as audio (Input/output error).")

    refused = [report(None, max_capture_seconds=0.1)]
    with monkeypatch.context() as patch:
        patch.setattr(codec_report, "read_wav", failing_disk)
        refused.append(report(None))

    assert [(earlier.passed, report(earlier).passed) for earlier in refused] == [(False, True)] * 2


def test_an_unchanged_capture_is_not_read_again(captures, monkeypatch):
    hashed = []
    monkeypatch.setattr(digests, "SETTLED_NS", -(10**9))
    monkeypatch.setattr(digests, "open_file", lambda name, real=digests.open_file: hashed.append(name) or real(name))
    (capture,) = list_captures(captures(0), 1800)

    first = capture.digest()
    assert (capture.digest(), len(hashed)) == (first, 3)
    os.truncate(capture.client, 1000)
    assert (capture.digest() != first, len(hashed)) == (True, 4)
