"""Verified export to ONNX and torch.export programs, and latency measurement."""
