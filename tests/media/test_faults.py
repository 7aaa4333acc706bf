"""A fault of the machine's, or of mtk's own, is never the file's."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path
from queue import SimpleQueue

import av
import pytest

from mtk_assets import MtkError, read_rejects
from mtk_assets.media import limits, video
from mtk_assets.media.audio import read_audio
from mtk_assets.media.images import read_animation, read_image
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.sources import isolated
from mtk_assets.tables.table import Table
from tests.support.clips import noise, tone, write_audio, write_frames, write_video, write_wav
from tests.support.decoders import misbehaving
from tests.support.tokenizers import counts
from tests.support.weights import GOLDENS

AUDIO = {"wav": "pcm_s16le", "flac": "flac", "opus": "libopus", "mp3": "libmp3lame", "m4a": "aac", "mka": "flac"}


def decoding(suffix):
    if suffix in AUDIO:
        path = write_audio(f"a.{suffix}", tone(1, 48000)[None], 48000, AUDIO[suffix], "mono")
        return lambda: list(read_audio(path))
    if suffix in ("png", "jpg"):
        path = write_frames(".", noise(1, 128, 128), f"a.{suffix}") / f"a.{suffix}"
        return lambda: read_image(path)
    if suffix == "gif":
        return lambda: list(read_animation(GOLDENS / "ordinary/gif.gif", DEFAULT_LIMITS))
    path = write_video(f"a.{suffix}", noise(20))
    return lambda: list(video.read_video(path))


@pytest.mark.parametrize("code", [errno.EIO, errno.EAGAIN])
@pytest.mark.parametrize("suffix", [*AUDIO, "mp4", "mkv", "ts", "avi", "png", "jpg", "gif"])
def test_one_failed_read_at_any_point_is_an_os_error(suffix, code, monkeypatch):
    decode, pread = decoding(suffix), os.pread

    def fail_at(number):
        reads = itertools.count()

        def read(*args):
            if next(reads) == number:
                raise OSError(code, os.strerror(code))
            return pread(*args)

        monkeypatch.setattr(os, "pread", read)
        return reads

    reads = fail_at(None)
    decode()
    total = next(reads)
    assert total > 0
    for number in range(total):
        fail_at(number)
        with pytest.raises(OSError, match=os.strerror(code)):
            decode()


@pytest.mark.parametrize("step", ["video._convert", "video.packets"])
def test_a_thread_that_ffmpeg_cannot_start_is_an_os_error(step, monkeypatch):
    path = write_video("a.mp4", noise(1))
    monkeypatch.setattr(f"mtk_assets.media.{step}", lambda *args: av.error.err_check(-errno.EAGAIN))

    with pytest.raises(OSError, match="temporarily unavailable"):
        next(video.read_video(path)).image()


def test_a_bug_in_the_decoding_code_ends_the_run_with_its_traceback(update, monkeypatch):
    write_wav("in/raise.wav", seed=9)
    monkeypatch.setattr("mtk_assets.pipeline.audio.source_audio", misbehaving)

    with pytest.raises(MtkError, match=r"ZeroDivisionError.*a bug in mtk") as raised:
        update()

    assert (raised.value.exit_code, Table("out").versions()) == (1, [])
    assert "in misbehaving" in raised.value.__notes__[0]


@pytest.mark.parametrize("how", ["no program", "dies", "cannot import"])
def test_a_decoder_that_cannot_start_ends_the_run(update, monkeypatch, how):
    monkeypatch.setattr(isolated, "_idle", SimpleQueue())
    if how == "cannot import":
        Path("soundfile.py").write_text("raise OSError('no libsndfile')")
        monkeypatch.syspath_prepend(".")
    else:
        monkeypatch.setattr(sys, "executable", shutil.which("false") if how == "dies" else "/no/python")

    with pytest.raises(MtkError, match="A decoder process cannot start") as raised:
        update()

    assert Table("out").versions() == []
    assert how != "cannot import" or "soundfile.py" in raised.value.__notes__[0]


def test_the_first_releases_rejects_are_tried_once_more(update, speech, monkeypatch):
    def cut_off(source):
        raise isolated.InputError(source.name, "is cut off.")

    (wrong := speech()).items = cut_off
    with monkeypatch.context() as patch:
        patch.setattr(limits, "RULES", 1)
        update(wrong)
        assert update().counts == counts(rejected=3)

    assert update().counts == counts(encoded=3)
    assert read_rejects("out").empty
