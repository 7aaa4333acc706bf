"""Compare an engine's outputs at its full batch with the source model's, run one image at a time."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from mtk_assets.engine.backends.base import Backend
from mtk_assets.engine.backends.tools import OnnxRuntime
from mtk_assets.engine.model import Tensors
from mtk_assets.engine.reference import MAX_DISTINCT, Reference, UnknownOperator

_TRY_FP32 = "If it uses FP16, which overflows above 65,504, try FP32: --precision fp32, or on TensorRT 11 an FP32 file."


class OutputCheck(BaseModel):
    """`error` and `spread` are shares of an output's largest reference value."""

    passed: bool
    summary: str
    tolerance: float
    error: float | None = None  # the largest difference from the reference
    spread: float | None = None  # how much the reference itself differs between images


def check_outputs(backend: Backend, engine: Path, streams: int, runtime: OnnxRuntime, tolerance: float) -> OutputCheck:
    try:
        reference = Reference(backend.model, runtime)
    except UnknownOperator as error:
        return OutputCheck(passed=False, summary=f"The outputs were not compared. {error}", tolerance=tolerance)
    batch = backend.model.batch_for(streams)
    images, alone = reference.sample(backend.clip, max(batch, MAX_DISTINCT))
    # A detector may find nothing in the clip's opening, so a small batch takes the images in which it finds most.
    found = np.array([sum(output.size for output in outputs.values()) for outputs in alone])
    rows = np.sort(np.argsort(-found, stable=True)[:batch])
    return compare(backend.infer(engine, backend.model.inputs(images[rows])), [alone[row] for row in rows], tolerance)


def compare(outputs: Tensors, alone: list[Tensors], tolerance: float) -> OutputCheck:
    """`alone` has the reference's outputs for each image: one row, or one for each detection."""

    def failed(summary: str) -> OutputCheck:
        return OutputCheck(passed=False, summary=summary, tolerance=tolerance)

    errors, spread, empty = [], 0.0, []
    for name in alone[0]:
        if name not in outputs:
            return failed(f"The engine has no output {name}.")
        parts, shape = [each[name] for each in alone], outputs[name].shape
        counts = [len(part) for part in parts]
        if any((sum(counts), *part.shape[1:]) != shape for part in parts):
            expected = (sum(counts), *parts[0].shape[1:])
            return failed(f"The engine's {name} has the shape {shape}, but the model's rows make {expected}.")
        if not outputs[name].size:
            empty.append(name)
            continue
        got, wanted = (
            np.reshape(rows, (shape[0], -1)).astype(np.float32) for rows in (outputs[name], np.concat(parts))
        )
        if not np.isfinite(wanted).all():
            return failed(f"The model's {name} holds NaN or infinite values.")
        if not np.isfinite(got).all():
            return failed(f"The engine's {name} holds NaN or infinite values. {_TRY_FP32}")
        # Rows of detections may say which image they are from, and for an image alone that is always 0.
        image_of_row = np.repeat(np.arange(len(parts)), counts)[:, None]
        wanted[:, ~wanted.any(axis=0) & (got == image_of_row).all(axis=0)] = image_of_row
        # Each column of detections has its own scale, or coordinates would hide a wrong score or class.
        largest = np.abs(wanted).max(axis=None if set(counts) == {1} else 0)
        scale = np.where(largest, largest, 1)
        by_row = (np.abs(got - wanted) / scale).max(axis=1)
        errors.append((float(by_row.max()), name, int(by_row.argmax())))
        spread = max(spread, float((np.ptp(wanted, axis=0) / scale).max()))
    if not errors:
        return failed("The outputs were not compared: the model finds nothing in the frames tried. Use a busier clip.")

    error, name, row = max(errors)
    passed = error <= tolerance
    summary = (
        f"At a batch of {len(alone)} the outputs {'match' if passed else 'differ from'} the model's: the largest "
        f"error is {error:.2g} (output {name}, row {row}), and engine.output_tolerance is {tolerance:g}."
    )
    if passed and len(alone) > 1 and spread <= tolerance:
        summary += f" The model's outputs vary by only {spread:.2g} between images, so mixed rows would not show."
    if empty:
        summary += f" Neither found anything for {', '.join(empty)}."
    return OutputCheck(passed=passed, summary=summary, tolerance=tolerance, error=error, spread=spread)
