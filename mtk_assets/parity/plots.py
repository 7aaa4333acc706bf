"""A report as one PNG, for the Dagster UI, which shows no HTML."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mtk_assets.core.wording import counted, percent
from mtk_assets.parity.audio.codec_report import CodecReport, worst_first
from mtk_assets.parity.reports import Report
from mtk_assets.parity.tokens.sweep import SweepReport


def codec_plot(report: CodecReport) -> bytes | None:
    """The error over time of the worst stream that has any to show."""
    drawable = [stream for stream in report.streams if any(side.frame_snr_db for side in stream.sides.values())]
    if not drawable:
        return None
    stream, judge = worst_first(drawable)[0], report.judge
    figure, axes = _figure(report, f"Stream {stream.i}, the worst of {len(drawable)}", height=3.5)
    step = judge.hop / judge.rate
    for name, side in stream.sides.items():
        if snrs := side.frame_snr_db:
            axes.stairs(np.negative(snrs), step * np.arange(len(snrs) + 1), baseline=None, linewidth=1.5, label=name)
    axes.axhline(-judge.min_frame_snr_db, color="black", linestyle="--", linewidth=1, label="limit for a frame")
    if faults := stream.fault_frames:
        axes.vlines(step * np.array(faults), 0, 1, transform=axes.get_xaxis_transform(), color="red", label="fault")
    axes.set(xlabel="seconds", ylabel="error of each frame, dB", xlim=0)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False)
    return _png(figure)


def sweep_plot(report: SweepReport, corpus: str) -> bytes:
    """Each table's equal share, coverage and drift."""
    bars: list[tuple[str, float | None, str]] = []
    for name, sweep in report.sweeps.items():
        bars.append((f"{name}: equal to the reference", sweep.equal_share, "tab:red" if sweep.fault else "tab:green"))
        left_out = f" ({counted(len(sweep.unchecked), 'source')} not checked)" if sweep.unchecked else ""
        bars.append((f"rows swept so far{left_out}", sweep.coverage, "silver"))
        if sweep.drift and sweep.drift.equal_share is not None:
            bars.append(("equal to the previous recipe", sweep.drift.equal_share, "tab:blue"))
    labels, shares, colours = zip(*bars, strict=True)
    title = f"Token parity of {corpus}".replace("$", r"\$")  # matplotlib reads text between dollars as a formula
    figure, axes = _figure(report, title, height=1 + 0.35 * len(bars))
    drawn = axes.barh(range(len(bars)), [share or 0 for share in shares], color=colours, tick_label=labels)
    axes.bar_label(drawn, ["nothing compared" if share is None else percent(share) for share in shares], padding=4)
    axes.set_xlim(0, 1)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _png(figure)


def _figure(report: Report, title: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(10, height), dpi=90, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title + " (stand-in weights)" * report.stand_in)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _png(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
