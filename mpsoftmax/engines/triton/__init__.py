"""The Triton engine and its kernels. Nothing outside this folder imports Triton."""
