"""The stand-in model of the engine group: ShuffleNet V2 x0.5 with seeded weights. Speed does not depend on them."""

import warnings
from pathlib import Path

from mtk_assets.checkpoints.find import Layout
from mtk_assets.checkpoints.hub import HubClient

FILE = "shufflenet_v2_x0_5.onnx"


def build(folder: Path, hub: HubClient) -> str:
    import torch
    from torchvision.models import shufflenet_v2_x0_5

    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        model = shufflenet_v2_x0_5()
        # Untrained, its outputs would all but ignore the input, and any engine would match them.
        # One pass that sets the normalization statistics keeps the signal alive through the layers.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        images = torch.nn.functional.interpolate(torch.rand(8, 3, 14, 14), size=224, mode="bilinear")
        model.train()(images)
        torch.onnx.export(
            model.eval(),
            (images[:2],),
            folder / FILE,
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
            dynamo=False,  # the newer exporter needs onnxscript
        )
    return "ShuffleNet V2 x0.5 with seeded random weights. Its speed is real, and its outputs mean nothing."


SHUFFLENET = Layout(files=(FILE,), stand_in="shufflenet-1", build_stand_in=build)
