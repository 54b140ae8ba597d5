"""Post-training int8 quantisation of ONNX graphs."""
