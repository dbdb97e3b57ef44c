"""ONNX files with the signatures that sherpa-onnx loads."""
