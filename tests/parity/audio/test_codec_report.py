import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.codec import CODEC_GOLDENS

CLIENT, SERVER = "exact_vs_client_chunked", "full_server_vs_exact"


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture
def compare(mtk, model):
    """Run the command, and give its result, rows and streams."""

    def run(folder, *flags):
        result = mtk("parity", "codec", "--dir", folder, "--model", model, *flags)
        rows = [strict_json(line) for line in result.out.splitlines()]
        assert (folder / "parity_diag.json").read_text() == json.dumps(rows, indent=1)
        return result, rows, strict_json((folder / "codec_parity.json").read_text())["streams"]

    return run


def assert_figures(found, expected, loose):
    if loose:
        assert found["snr_db"] < 3
        return
    assert found["lag"] == expected["lag"]
    assert found["corr"] == pytest.approx(expected["corr"], abs=1e-4)
    if (expected["snr_db"] or 0) > 100:
        assert found["snr_db"] > 90
    else:
        assert found["snr_db"] == pytest.approx(expected["snr_db"], abs=0.05)


def assert_placed(found, made):
    frame = made.get("frame", made.get("chunk", made.get("row", made.get("sample", -1) // 1920)))
    if frame >= 0:
        assert abs(found["frame"] - frame) <= 1
    for key in made.keys() & {"samples", "db", "level", "rate"}:
        assert found[key] == pytest.approx(made[key], abs=0.01)
    if made["kind"] == "holes":
        assert {step["samples"] for step in found["steps"]} == {-555}


@pytest.mark.parametrize("name", ["captures", "odd_captures"])
def test_every_golden_stream_gets_its_row_verdict_and_fault(compare, name):
    cases = json.loads((CODEC_GOLDENS / f"{name}.expected.json").read_text())
    result, rows, streams = compare(Path(shutil.copytree(CODEC_GOLDENS / name, name)))

    assert result.code == 1
    with_rows = [case for case in cases if case["row"]]
    for row, case in zip(rows, with_rows, strict=True):
        assert (row["i"], row["frames"], row["passed"]) == (case["i"], case["row"]["frames"], case["passed"])
        for side, key in (("client", CLIENT), ("full", SERVER)):
            assert_figures(row[key], case["row"][key], key in case.get("loose", []))
            assert row[key]["fault"] == case["fault"][side]
    for stream, case in zip(streams, cases, strict=True):
        found = {name.replace("server", "full"): side["diagnosis"] for name, side in stream["sides"].items()}
        assert {side: diagnosis["fault"] for side, diagnosis in found.items()} == case["fault"]
        assert stream["passed"] == case["passed"]
        for side in stream["sides"].values():  # stream 12 also lacks the start of its first chunk
            assert {other["fault"] for other in side["faults"][1:]} <= (
                {"lag", "unexplained"} if case["i"] == 12 else set()
            )
        assert_placed(found[case["made"]["side"]], case["made"])
        assert (f"warning: Stream {case['i']}," in result.err) == (not case["passed"])


def test_clean_streams_pass_until_a_floor_is_raised(compare, captures, monkeypatch):
    folder = captures(0, 1)
    assert compare(folder)[0].code == 0
    assert compare(captures(2), "--min-snr-db", 5)[0].code == 1  # its worst frame is still under the other floor
    monkeypatch.setenv("MTK_PARITY_MIN_FRAME_SNR_DB", "-5")
    assert compare(folder, "--min-snr-db", 5)[0].code == 0


def test_without_any_server_audio_only_the_client_is_compared(compare, captures):
    folder = captures(1)
    (folder / "full_1.wav").unlink()
    result, (row,), _ = compare(folder)
    assert result.code == 0
    assert row[SERVER] == {"snr_db": None, "corr": None, "lag": None, "fault": "skipped"}


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("spoil", "fault", "words"),
    [
        (lambda file: np.save(file, np.zeros((1, 16, 16), int)), "bad_codes", "either axis could be the frames"),
        (lambda file: np.save(file, np.zeros((2, 8, 16), int)), "bad_codes", "has shape [2, 8, 16]"),
        (lambda file: np.save(file, np.full((1, 16), 2150)), "no_frames", "only the row that says to stop"),
        (lambda file: np.save(file, np.full((3, 16), 2150)), "bad_codes", "row 0 has id 2150"),
        (lambda file: np.save(file, np.load(file).astype(float)), "bad_codes", "float64, not integers"),
        (lambda file: np.save(file, np.load(file).ravel()), "bad_codes", "has shape [128]"),
        (lambda file: np.save(file, np.full((2, 16), -1)), "bad_codes", "row 0 has id -1"),
        (lambda file: np.save(file, np.full((2, 16), 2048)), "bad_codes", "row 0 has id 2048"),
        (lambda file: np.save(file, np.zeros((22_501, 16), np.int8)), "over_limit", "22,501 frames (1800.08 s)"),
        (lambda file: np.save(file, np.array([Tripwire()])), "bad_codes", "pickle"),
        (lambda file: file.write_bytes(file.read_bytes()[:200]), "bad_codes", "not a whole .npy"),
        (lambda file: file.write_bytes(b""), "bad_codes", "not a whole .npy"),
        (Path.unlink, "missing", "no such file"),
    ],
)
def test_bad_codes_fail_their_own_stream_only(compare, captures, spoil, fault, words):
    folder = captures(0, 1)
    spoil(folder / "client_0.codes.npy")
    result, rows, streams = compare(folder)
    assert (result.code, [(row["i"], row["passed"]) for row in rows]) == (1, [(1, True)])
    assert streams[0]["sides"]["codes"]["diagnosis"]["fault"] == fault
    assert "client_0.codes.npy" in result.err
    assert words in result.err
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("dtype", ["<u2", ">i4"])
def test_codes_may_have_any_integer_type_and_order(compare, captures, dtype):
    file = captures(1) / "client_1.codes.npy"
    np.save(file, np.asfortranarray(np.load(file).astype(dtype)))
    assert compare(file.parent)[0].code == 0


def test_a_file_that_is_not_audio_fails_its_side_only(compare, captures):
    folder = captures(1)
    (folder / "client_1.wav").write_text("502 Bad Gateway")
    _, (row,), _ = compare(folder)
    assert (row[CLIENT]["fault"], row[SERVER]["fault"]) == ("unreadable", "ok")


def test_a_stereo_file_is_averaged_and_says_so(compare, captures):
    file = captures(1) / "client_1.wav"
    samples, rate = soundfile.read(file)
    soundfile.write(file, np.stack([samples, 0 * samples], axis=1), rate, subtype="PCM_24")
    found = compare(file.parent)[1][0][CLIENT]
    assert (found["fault"], found["db"]) == ("gain", pytest.approx(-6.02, abs=0.01))
    assert "2 channels" in found["note"]


@pytest.mark.parametrize(
    ("log", "seams"),
    [('\ufeff{"chunks": [{"frames": 2}, {"frames": 4}, {"frames": 6}]}', [2, 6]), ('{"chunks": 3}', []), ("{", [])],
)
def test_the_clients_log_gives_the_seams_and_never_fails_a_stream(compare, captures, log, seams):
    folder = captures(1)
    (folder / "client_1.json").write_text(log, encoding="utf-8")
    result, _, (stream,) = compare(folder)
    assert (result.code, stream["seams"]) == (0, seams)
    assert ("client_1.json" in result.err) == (not seams)


@pytest.mark.parametrize(
    ("name", "words"),
    [(".", "holds no captures"), ("absent", "no such folder"), ("memory://x", "a path on this machine")],
)
def test_no_captures_is_an_error_before_any_download(mtk, name, words):
    result = mtk("parity", "codec", "--dir", name)
    assert (result.code, result.out) == (2, "")
    assert words in result.err
    assert not Path("parity_diag.json").exists()


def test_the_report_can_go_elsewhere(mtk, model, captures):
    folder = captures(1)
    assert mtk("parity", "codec", "--dir", folder, "--model", model, "--out", "report").code == 0
    assert len(list(Path("report").iterdir())) == len(list(folder.iterdir())) == 3


def test_what_both_sides_say_together_points_at_the_cause(compare, captures):
    folder = captures(11)
    assert "sampled different tokens" in compare(folder)[0].err
    np.save(folder / "client_11.codes.npy", 2047 - np.load(folder / "client_11.codes.npy"))
    assert "is this the model that made the capture" in compare(folder)[0].err
