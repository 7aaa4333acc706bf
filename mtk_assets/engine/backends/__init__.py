"""What builds and runs engines: NVIDIA's tools, or ONNX Runtime on a CPU."""
