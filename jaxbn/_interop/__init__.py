"""ONNX export, and PyTorch weights."""
