"""Files that are odd, but ordinary. tests/goldens/ordinary says what each is."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from mtk_assets import InputError, read_rejects, read_table
from mtk_assets.media.audio import read_audio
from mtk_assets.media.blocks import SILENT_CHANNEL
from mtk_assets.media.limits import CONCEALED, DEFAULT_LIMITS, UNLIKE_FRAMES
from mtk_assets.media.resample import resample, windows
from mtk_assets.models.cosmos.chunks import chunk_pixels
from mtk_assets.sources.listing import list_sources, source_at
from mtk_assets.tables.table import Table
from tests.support.clips import cut_off, noise, number_of, numbered, tone, write_audio, write_frames, write_video
from tests.support.tokenizers import counts
from tests.support.weights import GOLDENS

ODD = GOLDENS / "ordinary"
CONCEAL = replace(DEFAULT_LIMITS, on_damage="conceal")


def at_16k(media, *options):
    return np.concatenate([window.samples for window in windows(read_audio(media, *options), 16000, 1)])


def chunks(source, limits=DEFAULT_LIMITS):
    pixels, times, notes = zip(*chunk_pixels(source, limits, "square"), strict=True)
    return np.concatenate(pixels), round(sum(each["duration"] for each in times), 3), set(notes[-1])


@pytest.mark.parametrize("name", ["ogg_no_eos.ogg", "mp3_trailing.mp3", "wav_overstated.wav"])
def test_a_whole_file_gives_its_twins_samples_and_a_part_of_it_is_refused(name):
    assert np.array_equal(at_16k(ODD / name), at_16k(ODD / "twins" / name))
    for limits in (DEFAULT_LIMITS, CONCEAL):
        with pytest.raises(InputError, match="cut off"):
            at_16k(cut_off(shutil.copy(ODD / name, name)), limits)


@pytest.mark.parametrize(("name", "seconds"), [("mp3_joined.mp3", 4.442), ("rate_change.mp3", 4.411)])
def test_joined_files_are_read_whole(name, seconds):
    assert len(at_16k(ODD / name)) / 16000 == pytest.approx(seconds, abs=0.005)


def test_each_part_is_resampled_from_its_own_rate():
    parts = [(tone(1.5, rate, seed=rate), rate) for rate in (44100, 8000)]
    for samples, rate in parts:
        write_audio(f"{rate}.aac", samples[None], rate, "aac", "mono")
    alone = [resample(np.concatenate([b.samples for b in read_audio(Path(f"{r}.aac"))]), r, 16000) for _, r in parts]

    both = at_16k(Path("44100.aac").read_bytes() + Path("8000.aac").read_bytes())

    assert len(both) == pytest.approx(sum(map(len, alone)), abs=2)
    np.testing.assert_allclose(both[: len(alone[0])], alone[0], atol=1e-6)
    assert np.corrcoef(both[-9000:], alone[1][-9000:])[0, 1] > 0.99


def test_a_silent_channel_that_was_asked_for_is_warned_of(update, speech, caplog):
    shutil.copy(stereo := ODD / "silent_first_channel.wav", "in/z.wav")

    manifest = update(speech(channel=0)).manifest

    assert Table("out").sources(manifest)["notes"].to_pylist() == [[], [], [], [SILENT_CHANNEL]]
    assert f"1 of 4 sources: {SILENT_CHANNEL}." in caplog.messages
    caplog.clear()
    assert np.array_equal(at_16k(stereo, DEFAULT_LIMITS, 1), at_16k(ODD / "twins" / stereo.name))
    assert caplog.messages == []
    at_16k(stereo)
    assert SILENT_CHANNEL in caplog.text


def test_a_bad_packet_is_concealed_only_when_asked(update, speech, caplog):
    shutil.copy(ODD / "one_bad_packet.mp3", "in")

    assert update().counts == counts(encoded=3, rejected=1)
    assert "--on-damage conceal" in read_rejects("out").cause[0]
    assert update(speech(on_damage="conceal")).counts == counts(encoded=1, reused=3)
    assert f"1 of 4 sources: {CONCEALED}." in caplog.messages
    assert update().counts == counts(reused=3, rejected=1)


def test_audio_after_a_concealed_mp3_frame_keeps_its_time():
    found, twin = at_16k(ODD / "one_bad_packet.mp3", CONCEAL), at_16k(ODD / "twins/one_bad_packet.mp3")

    np.testing.assert_allclose(found[24000:35000], twin[24000:35000], atol=1e-4)


@pytest.mark.parametrize(("suffix", "codec"), [("flac", "flac"), ("m4a", "aac")])
def test_other_codecs_are_concealed_in_time_too(suffix, codec):
    path = write_audio(f"a.{suffix}", tone(6, 48000)[None], 48000, codec, "mono")
    whole, data = at_16k(path), path.read_bytes()
    damaged = data[: len(data) // 2] + bytes(500) + data[len(data) // 2 + 500 :]
    assert np.array_equal(at_16k(path, CONCEAL), whole)
    with pytest.raises(InputError, match="--on-damage"):
        at_16k(damaged)

    found = at_16k(damaged, CONCEAL)

    assert len(found) == pytest.approx(len(whole), abs=16)
    assert np.corrcoef(found[80_000:95_000], whole[80_000:95_000])[0, 1] > 0.99
    assert CONCEALED in list(read_audio(damaged, CONCEAL))[-1].notes


def test_much_damage_is_not_concealed():
    data = bytearray(write_audio("a.m4a", tone(3, 48000)[None], 48000, "aac", "mono").read_bytes())
    data[4000:14000] = bytes(10000)

    with pytest.raises(InputError, match="too damaged to conceal"):
        at_16k(bytes(data), CONCEAL)


def test_a_bad_frame_is_concealed_only_when_asked():
    with pytest.raises(InputError, match="--on-damage conceal"):
        chunks(source_at(ODD, "one_bad_frame.mp4"))

    pixels, seconds, notes = chunks(source_at(ODD, "one_bad_frame.mp4"), CONCEAL)

    assert (seconds, CONCEALED in notes) == (2, True)
    assert np.array_equal(pixels[:40], chunks(source_at(ODD, "twins/one_bad_frame.mp4"))[0][:40])


def test_a_held_frame_stays_until_the_next_one_starts():
    pixels, seconds, _ = chunks(source_at(ODD, "held_frame.mp4"))

    assert np.array_equal(pixels, chunks(source_at(ODD, "twins/held_frame.mkv"))[0])
    assert (seconds, [red > blue for red, _, blue in pixels[:, 80, 80]].index(False)) == (1.867, 48)


def test_a_lost_last_frame_is_noted_too():
    data = write_video(
        "a.mov", numbered(17), codec="png", prepare=lambda s: setattr(s, "pix_fmt", "rgb24")
    ).read_bytes()
    Path("a.mov").write_bytes(b"JUNK".join(data.rsplit(b"\x89PNG", 1)))

    pixels, seconds, notes = chunks(source_at(".", "a.mov"), CONCEAL)

    assert (number_of(pixels[16]), seconds, CONCEALED in notes) == (15, round(17 / 30, 3), True)


@pytest.mark.parametrize("name", ["gif.gif", "animated_webp.webp"])
def test_each_animation_is_a_clip_of_its_own(name, mtk, cosmos_checkpoint):
    Path("in").mkdir()
    for number in range(8):
        shutil.copy(ODD / name, f"in/{number}{name}")

    assert (
        json.loads(mtk("cosmos", "tokenize", "in", "--out", "out", "--checkpoint", cosmos_checkpoint).out)["rows"] == 24
    )

    assert read_table("out").groupby("source").duration.sum().tolist() == pytest.approx([0.8] * 8)
    with pytest.raises(InputError, match="not a"):
        chunks(source_at(".", cut_off(shutil.copy(ODD / name, name)).name))


@pytest.mark.parametrize("suffix", ["gif", "webp", "avif", "apng"])
def test_an_animation_follows_its_frames_durations(suffix):
    first, *rest = map(Image.fromarray, numbered(40)[::10])
    first.save(f"a.{suffix}", save_all=True, append_images=rest, duration=[100, 100, 100, 500], lossless=True)

    pixels, seconds, _ = chunks(*list_sources(".", "video"))

    assert (seconds, [round(number_of(frame), -1) for frame in pixels[:24:3]]) == (0.8, [0, 10, 20, *[30] * 5])


def test_avif_files_are_frames_unless_there_are_others():
    write_frames("avif", numbered(8), "{}.avif")
    write_frames(write_frames("png", numbered(8)), numbered(1), "cover.avif")

    assert [chunks(source)[1] for source in list_sources(".", "video")] == [0.267, 0.267]


def test_unrelated_photos_are_no_clip():
    def folder(name, frames, step):
        for number, frame in enumerate(frames):
            write_frames(name, [frame], f"IMG_{9 + step * number}.png")
        return source_at(".", name)

    blocks = [frame.repeat(8, 0).repeat(8, 1) for frame in noise(9, 8, 6)]
    for photos in (folder("gaps", blocks, 37), folder("in a row", blocks, 1), folder("grainy", noise(9), 1)):
        with pytest.raises(InputError, match=r"is not a clip.*--allow-unrelated-frames"):
            chunks(photos)
        assert chunks(photos, replace(DEFAULT_LIMITS, allow_unrelated_frames=True))[2] == {UNLIKE_FRAMES}
    assert chunks(folder("every tenth frame", numbered(9), 10))[2] == set()


def test_a_wav_that_lacks_a_few_samples_is_still_refused():
    soundfile.write("a.wav", tone(1), 16000)

    with pytest.raises(InputError, match="cut off"):
        at_16k(Path("a.wav").read_bytes()[:-20])
