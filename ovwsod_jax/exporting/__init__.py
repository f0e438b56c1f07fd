"""The `export` command: a detector as one ONNX file."""
