"""Things that a GPU does to a model, on a machine that has none."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

SECOND_GPU = torch.device("cuda:1")
CONVOLUTIONS = {"convolution", "_convolution_mode", "conv1d", "conv2d", "conv3d", "conv_transpose1d"}
PRODUCTS = {"addmm", "baddbmm", "bmm", "linear", "matmul", "mm"}


class Tf32(TorchDispatchMode):
    """Round an operator's inputs to TF32 wherever its own arguments, or torch's CUDA switches, would allow it."""

    rounded = 0

    def __enter__(self):
        """As a training script would. torch allows it in convolutions already."""
        self.before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
        return super().__enter__()

    def __exit__(self, *error):
        torch.backends.cuda.matmul.fp32_precision = self.before
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, given = (
            operator.overloadpacket.__name__,
            dict(zip([a.name for a in operator._schema.arguments], args, strict=False)),
        )
        switch = torch.backends.cudnn.conv if name in CONVOLUTIONS else torch.backends.cuda.matmul
        if given.get("allow_tf32", name in CONVOLUTIONS | PRODUCTS and switch.fp32_precision == "tf32"):
            args = [self._round(arg) for arg in args]
        return operator(*args, **kwargs or {})

    def _round(self, value):
        if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32):
            return value
        self.rounded += 1
        return ((value.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


class Operations(TorchDispatchMode):
    """Counts torch's operations, views included: each costs the host a few microseconds."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.namespace == "aten"
        return operator(*args, **kwargs or {})


class _OnlyOnTheGpu(FakeTensorMode):
    """The host's own tensors stay real, so that files can be read. So do the sizes in transformers' buffers."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._to_copy.default and (args[0].ndim, args[0].dtype) == (0, torch.int64):
            return args[0]
        leaves = tree_leaves([args, kwargs])
        if any(isinstance(x, FakeTensor) or (isinstance(x, torch.device) and x.type == "cuda") for x in leaves):
            args = tree_map_only(lambda x: type(x) is torch.Tensor, self.from_tensor, args)
            return super().__torch_dispatch__(operator, types, args, kwargs)
        return operator(*args, **{name: value for name, value in kwargs.items() if name != "pin_memory"})


@contextmanager
def fake_gpu():
    """Tensors on a GPU have shapes and types, and no values. An operator that mixes two devices raises."""

    def numpy(tensor):
        if tensor.device.type != "cpu":
            raise TypeError(f"a tensor on {tensor.device} cannot be an array")
        return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))

    def load(file, map_location, load=torch.jit.load):
        return load(file).to(map_location)

    def convert(traced, change):  # torch's own way fails on a trace's fake tensors
        for module in traced.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                module._c.setattr(name, change(tensor.detach()))
        return traced

    with (
        _OnlyOnTheGpu(allow_non_fake_inputs=True),
        mock.patch.object(FakeTensor, "numpy", numpy, create=True),
        mock.patch.object(torch.cuda, "current_stream"),
        mock.patch.object(torch.jit, "load", load),
        mock.patch.object(torch.jit.ScriptModule, "_apply", convert),
    ):
        yield
