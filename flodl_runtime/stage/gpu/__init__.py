"""Llama-like layers on CUDA and ROCm, in Triton's kernels. Importing any module here needs Triton."""
