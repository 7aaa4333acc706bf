"""Run the ONNX file as it stands, one image at a time, and compare an engine's outputs at its full batch with it."""

import logging
import re
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from mtk_assets.engine.backends.base import Backend
from mtk_assets.engine.backends.tools import OnnxRuntime, Tools
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.model import Model, Tensors, infer
from mtk_assets.errors import InputError, brief

log = logging.getLogger(__name__)

TRIAL_BATCH = 3
MAX_DISTINCT = 7  # images in a fixed batch, where each costs a whole batch to run alone

_EXPORT_AGAIN = "Export it again, with a batch axis that is dynamic or fixed throughout."

_TRY_FP32 = "If it uses FP16, which overflows above 65,504, try FP32: --precision fp32, or on TensorRT 11 an FP32 file."


class UnknownOperator(InputError):
    """A valid model that ONNX Runtime cannot run, such as one that uses a TensorRT plugin."""


class Reference:
    def __init__(self, model: Model, runtime: OnnxRuntime) -> None:
        self.model = model
        try:
            self.session = runtime.session(model.path)
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            pattern = "No Op registered|not a registered|NOT_IMPLEMENTED|Unsupported model IR|opset"
            kind = UnknownOperator if re.search(pattern, str(error)) else InputError
            raise kind(model.path, f"ONNX Runtime cannot load it: {brief(error)}.") from None

    def sample(self, clip: Clip, batch: int) -> tuple[np.ndarray, list[Tensors]]:
        """A batch of different images, and the outputs of each when it is run alone."""
        distinct = min(batch, MAX_DISTINCT) if self.model.fixed_batch else batch
        images, order = clip.different_images(distinct, *self.model.image_shape), np.arange(batch) % distinct
        alone = [self._alone(image) for image in images]
        return images[order], [alone[index] for index in order]

    def irregular_outputs(self, clip: Clip) -> list[str]:
        """Try the model, and name the outputs that are not one row of a fixed size for each image.

        It refuses a model that cannot be batched: a graph can declare a dynamic batch and hold a constant Reshape.
        """
        batch = self.model.batch_for(TRIAL_BATCH)
        images, alone = self.sample(clip, max(batch, TRIAL_BATCH))
        irregular = []
        for name, value in self._run(images[:batch]).items():
            shapes = [outputs[name].shape for outputs in alone]
            rows = sum(shape[0] for shape in shapes[:batch])
            if any((rows, *shape[1:]) != value.shape for shape in shapes[:batch]):
                cause = f"for a batch of {batch} its output {name} has the shape {value.shape}"
                raise InputError(self.model.path, f"{cause}: not a row for each image or detection. {_EXPORT_AGAIN}")
            if set(shapes) != {(1, *value.shape[1:])}:
                irregular.append(name)
        return irregular

    def _alone(self, image: np.ndarray) -> Tensors:
        """A fixed batch is filled with copies of the image, and the first copy's rows are kept."""
        copies = self.model.batch_for(1)
        outputs = self._run(image[None].repeat(copies, 0))
        return {name: value[: len(value) // copies] for name, value in outputs.items()}

    def _run(self, images: np.ndarray) -> Tensors:
        model, batch = self.model, len(images)
        try:
            return infer(self.session, model.inputs(images))
        except Exception as error:
            batched = batch > model.batch_for(1)
            advice = f"The graph fixes the batch somewhere. {_EXPORT_AGAIN}" if batched else "Check the size."
            shape = "x".join(map(str, model.shapes(batch)[model.input_name]))
            raise InputError(model.path, f"does not run on an input of {shape}: {brief(error)}. {advice}") from None


class OutputCheck(BaseModel):
    """`error` and `spread` are shares of an output's largest reference value."""

    passed: bool
    summary: str
    tolerance: float
    error: float | None = None  # the largest difference from the reference
    spread: float | None = None  # how much the reference itself differs between images


def try_model(backend: Backend, tools: Tools) -> None:
    """Run the ONNX file on a few frames, and refuse what this back end's pipeline could not run."""
    try:
        irregular = Reference(backend.model, tools.onnx_runtime).irregular_outputs(backend.clip)
    except UnknownOperator as error:
        if backend.name == "cpu":
            raise
        log.warning("%s TensorRT may, but there will be no outputs to compare its own with.", error)
        return
    if irregular and backend.name == "nvidia":
        raise InputError(
            backend.model.path,
            f"its output {irregular[0]} is not one row of a fixed size for each image, which nvinfer needs for its "
            "buffers. If it has a row for each detection, export the model without NMS, or with the detections "
            "padded to batch x limit x values. The cpu back end takes it as it is.",
        )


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
