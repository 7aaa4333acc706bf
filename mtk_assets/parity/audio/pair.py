"""Compare two audio files, with no model."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mtk_assets.core.wording import counted
from mtk_assets.errors import InputError
from mtk_assets.parity.audio.align import MOST_STRETCH, PASSBAND, overlap, read_at
from mtk_assets.parity.audio.captures import BadFile, Wav, read_wav, require_samples
from mtk_assets.parity.audio.diagnose import diagnose
from mtk_assets.parity.audio.faults import Clips, Judge, Side, by_severity, clips_of, fault_frames
from mtk_assets.parity.reports import Report
from mtk_assets.parity.settings import ParitySettings

FRAME_SECONDS = 0.08
LIMIT_RATE = 48_000  # the limit in seconds counts samples at this rate, since a header can claim any
RATES = range(1000, 768_001)


class AudioReport(Report, frozen=True):
    stem: ClassVar[str] = "audio_parity"

    reference: str
    test: str
    judge: Judge
    frames: int
    sides: dict[str, Side]  # "test", or one for each channel

    @property
    def fault_frames(self) -> list[int]:
        return fault_frames(self.sides.values())

    @property
    def summary(self) -> str:
        kinds = dict.fromkeys(found["fault"] for found in self.row()["faults"])
        return f"It fails: {', '.join(kinds)}." if kinds else "It passes."

    def row(self) -> dict[str, Any]:
        """The line that the command prints. Its figures are those of the worst channel."""
        sides = list(self.sides.values())
        channels = {id(found): n for n, side in enumerate(sides) for found in side.faults}
        faults = [
            found.row() | ({"channel": channels[id(found)]} if sides[1:] else {})
            for found in by_severity(found for side in sides for found in side.faults)
        ]
        worst = min(sides, key=lambda side: (not side.faults, side.snr_db or 0))
        figures = worst.model_dump(include={"snr_db", "corr", "lag"}) | ({"note": worst.note} if worst.note else {})
        verdict = {"passed": self.passed, "fault": faults[0]["fault"] if faults else "ok", "faults": faults}
        return verdict | figures | {"rate": self.judge.rate, "hop": self.judge.hop}


def report_audio(
    reference: Path, test: Path, settings: ParitySettings, delay: int, resample: bool, hop: int | None, max_samples: int
) -> tuple[AudioReport, Clips]:
    """Compare two files. `delay` is in the test's samples, and `hop` in the reference's."""
    ref = read_wav(reference, settings.max_capture_seconds, LIMIT_RATE, 1, max_samples)
    if ref.rate not in RATES:
        raise InputError(reference, f"has a rate of {ref.rate:,} Hz, outside {RATES[0]:,} to {RATES[-1]:,}.")
    hop = min(hop or round(ref.rate * FRAME_SECONDS), len(ref.channels) + ref.rate)
    judge = Judge(ref.rate, hop, settings.min_snr_db, settings.min_frame_snr_db)
    signals = {"reference": (ref.mono, ref.rate)}
    try:
        wav = read_wav(test, settings.max_capture_seconds, LIMIT_RATE, hop, max_samples)
    except BadFile as error:
        if error.diagnosis.fault not in ("empty", "non_finite"):  # those two are a codec's faults, and get a verdict
            raise
        sides = {"test": Side.of(test, [error.diagnosis])}
    else:
        if resample and not 1 / MOST_STRETCH <= wav.rate / ref.rate <= MOST_STRETCH:
            raise InputError(test, f"has a rate of {wav.rate:,} Hz, too far from {ref.rate:,} Hz to resample.")
        if resample:
            require_samples(test, len(wav.channels) * ref.rate // wav.rate, max_samples, f" at {ref.rate:,} Hz")
        if not -len(ref.channels) * wav.rate / ref.rate < delay < len(wav.channels):
            raise InputError(test, f"has nothing left to compare after a delay of {counted(delay, 'sample', ',')}.")
        signals["test"] = wav.mono, wav.rate
        sides = {}
        for name, (ours, theirs, notes) in _channels(ref, wav).items():
            sides[name] = _compare(judge, ours, theirs, test, wav.rate, delay, resample, notes)
    report = AudioReport(
        passed=not any(side.faults for side in sides.values()),
        stand_in=False,
        reference=str(reference),
        test=str(test),
        judge=judge,
        frames=-(-len(ref.channels) // hop),
        sides=sides,
    )
    return report, clips_of(signals, sides.values(), judge)


def _channels(ref: Wav, test: Wav) -> dict[str, tuple[np.ndarray, np.ndarray, list[str]]]:
    """The signals to compare. With as many channels on both sides each is a pair, since a mean would hide a swap."""
    counts = ref.channels.shape[1], test.channels.shape[1]
    if counts[0] == counts[1] > 1:
        pairs = enumerate(zip(ref.channels.T, test.channels.T, strict=True))
        return {f"channel {n}": (ours.astype(float), theirs.astype(float), []) for n, (ours, theirs) in pairs}
    notes = [f"The reference has {counted(counts[0], 'channel')} and it has {counts[1]}, so their means were compared."]
    return {"test": (ref.mono, test.mono, notes if max(counts) > 1 else [])}


def _compare(
    judge: Judge, ref: np.ndarray, test: np.ndarray, file: Path, rate: int, delay: int, resample: bool, notes: list[str]
) -> Side:
    stretch = rate / judge.rate if resample else 1
    if stretch != 1:
        band = PASSBAND * min(stretch, 1)
        notes.append(f"It was resampled from {rate} Hz, and only audio under {band * judge.rate / 2:.0f} Hz counts.")
        ref, test = _in_one_band(ref, test, stretch, delay, band)
        rate = judge.rate
    elif delay:
        ref, test = _without_delay(ref, test, delay)
    if delay:
        notes.append(f"A delay of {counted(delay, 'sample')} was allowed, and any lag is beyond that.")
    faults = diagnose(judge, ref, test, rate)
    return Side.measured(file, faults, judge, ref, test, notes)


def _without_delay(ref: np.ndarray, test: np.ndarray, delay: int, slack: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The test may hold all of the reference, or be as long as it and so lack an end, as after a delay line."""
    whole = any(abs(len(test) - len(ref) - surplus) <= slack for surplus in (0, delay))
    # What an early test lacks is taken as right, so that places stay those of the reference.
    test = np.append(ref[: max(-delay, 0)], test[max(delay, 0) :])
    return overlap(ref, test, 0) if whole else (ref, test)


def _in_one_band(
    ref: np.ndarray, test: np.ndarray, stretch: float, delay: int, band: float
) -> tuple[np.ndarray, np.ndarray]:
    """Both at the reference's rate, without the delay. Resamplers differ at the ends, and in rounding a length."""
    whole = int(delay / stretch)
    test = read_at(test, delay - whole * stretch, stretch, max(round(len(test) / stretch), whole + 1), band / stretch)
    ref, test = _without_delay(read_at(ref, 0, 1, len(ref), band), test, whole, slack=round(2 / min(stretch, 1)))
    if len(ref) == len(test) > 4 * (ends := round(8 / band)):
        for signal in (ref, test):
            signal[:ends] = signal[-ends:] = 0
    return ref, test
