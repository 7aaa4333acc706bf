"""The ONNX file as it stands, run by ONNX Runtime: the reference for an engine's outputs."""

import re

import numpy as np

from mtk_assets.engine.backends.tools import OnnxRuntime
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.model import Model, Tensors, infer
from mtk_assets.errors import InputError, brief

TRIAL_BATCH = 3
MAX_DISTINCT = 7  # images in a fixed batch, where each costs a whole batch to run alone

_EXPORT_AGAIN = "Export it again, with a batch axis that is dynamic or fixed throughout."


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
