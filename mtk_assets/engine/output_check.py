"""Compare an engine's outputs at its full batch with the source model's, run one image at a time."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from mtk_assets.engine.backends.base import Backend
from mtk_assets.engine.backends.tools import OnnxRuntime
from mtk_assets.engine.model import Outputs, UnknownOperator, open_source


class OutputCheck(BaseModel):
    """`error` and `spread` are shares of an output's largest reference value."""

    passed: bool
    summary: str
    tolerance: float
    error: float | None = None  # the largest difference from the reference
    spread: float | None = None  # how much the reference itself differs between images


def check_outputs(backend: Backend, engine: Path, batch: int, runtime: OnnxRuntime, tolerance: float) -> OutputCheck:
    model = backend.model
    try:
        source = open_source(model, runtime)
    except UnknownOperator as error:
        return OutputCheck(passed=False, summary=f"The outputs were not compared. {error}", tolerance=tolerance)
    inputs = model.tensor(backend.clip.different_images(batch, model.height, model.width))
    rows = [model.infer(source, image[None]) for image in inputs]
    return compare(backend.infer(engine, inputs), rows, tolerance)


def compare(outputs: Outputs, rows: list[Outputs], tolerance: float) -> OutputCheck:
    def failed(summary: str) -> OutputCheck:
        return OutputCheck(passed=False, summary=summary, tolerance=tolerance)

    errors, spread = [], 0.0
    for name in rows[0]:
        if name not in outputs:
            return failed(f"The engine has no output {name}.")
        if {row[name].shape for row in rows} != {(1, *outputs[name].shape[1:])} or len(outputs[name]) != len(rows):
            return failed(f"The engine's {name} has the shape {outputs[name].shape}, not a row like the model's each.")
        got = np.asarray(outputs[name], np.float32).reshape(len(rows), -1)
        wanted = np.array([row[name].ravel() for row in rows], np.float32)
        for whose, values in (("model", wanted), ("engine", got)):
            if not np.isfinite(values).all():
                return failed(f"The {whose}'s {name} holds NaN or infinite values.")
        scale = np.abs(wanted).max(initial=0) or 1.0
        by_row = np.abs(got - wanted).max(axis=1, initial=0) / scale
        errors.append((float(by_row.max()), name, int(by_row.argmax())))
        spread = max(spread, float(np.ptp(wanted, axis=0).max(initial=0) / scale))

    error, name, row = max(errors)
    passed = error <= tolerance
    summary = (
        f"At a batch of {len(rows)} the outputs {'match' if passed else 'differ from'} the model's: the largest "
        f"error is {error:.2g} (output {name}, row {row}), and engine.output_tolerance is {tolerance:g}."
    )
    if passed and len(rows) > 1 and spread <= tolerance:
        summary += f" The model's outputs vary by only {spread:.2g} between images, so mixed rows would not show."
    return OutputCheck(passed=passed, summary=summary, tolerance=tolerance, error=error, spread=spread)
