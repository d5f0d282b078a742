"""The CUDA engine, for MXNet's own GPUs: its cuBLAS products, with small kernels between them."""
