"""Translating a network to ONNX, and checking the result. This needs the extra `export`."""
