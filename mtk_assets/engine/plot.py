"""An image of a profile: the probes, each pipeline run, and the target."""

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from mtk_assets.engine.profile import Profile


def plot(profile: Profile) -> bytes:
    """A PNG with two panels, since a rate that falls with the batch is often taken for a slowdown."""
    figure = Figure(figsize=(10, 4.4), dpi=90, layout="constrained")
    each, total = figure.subplots(1, 2)
    target, fit = profile.needed_fps, profile.fit
    sizes = np.geomspace(1, 1.3 * max(8, *(run.streams for run in profile.runs)), 50)
    probes = [(probe.batch, probe.qps) for probe in profile.probes]
    held = [(run.streams, run.fps) for run in profile.runs if run.fps >= target]
    missed = [(run.streams, run.fps) for run in profile.runs if 0 < run.fps < target]
    crashed = [(run.streams, target) for run in profile.runs if run.fault]
    series = [
        (f"needed, {target:g} fps", [(n, target) for n in sizes], "-", "black"),
        (f"fit, {fit.a:.4g} * n^{-fit.alpha:.2f}", [(n, fit.a * n**-fit.alpha) for n in sizes], ":", "gray"),
        ("engine alone", probes, "s", "gray"),
        ("pipeline held", held, "o", "tab:blue"),
        ("pipeline missed", missed, "v", "tab:orange"),
        ("pipeline crashed", crashed, "x", "tab:red"),
    ]
    for label, points, style, colour in series:
        if points:
            n, rate = np.array(points).T
            each.plot(n, rate, style, color=colour, label=label)
            total.plot(n, n * rate, style, color=colour)

    each.set(xscale="log", yscale="log", ylabel="batches a second (fps of each stream)")
    for axis in (each.xaxis, each.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    total.set(ylabel="images a second", xlim=0, ylim=0)
    for panel in (each, total):
        panel.set_xlabel("batch size = streams")
        panel.grid(alpha=0.25)
        if profile.bs_opt:
            panel.axvline(profile.bs_opt, color="tab:blue", linestyle="--", linewidth=1)
    each.legend(fontsize="small")
    stand_in = ", stand-in model" if profile.model.stand_in else ""
    figure.suptitle(f"bs_opt = {profile.bs_opt} ({profile.backend} back end{stand_in})")

    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
