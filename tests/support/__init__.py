"""What tests share: builders of media and checkpoints, servers, and fakes of NVIDIA's tools."""
