"""The block-sparse format, its layers, and their CPU and GPU kernels."""
