import os
from pathlib import Path
from typing import TYPE_CHECKING

import dagster as dg

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class OnnxRuntime(dg.ConfigurableResource):
    """ONNX Runtime, on every core that this process may use."""

    def cores(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def session(self, model: Path | bytes, optimize: bool = False, save_to: Path | None = None) -> "InferenceSession":
        """Open a graph as it stands, or optimized for this machine. `save_to` keeps the graph that it runs."""
        import onnxruntime

        options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
        options.optimized_model_filepath = str(save_to or "")
        options.intra_op_num_threads = self.cores()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the decoders need those cycles
        options.log_severity_level = 4  # errors are raised as well as logged
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
