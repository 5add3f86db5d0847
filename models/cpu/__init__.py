"""Fused CPU kernels. Each stands in for torch or FBGEMM code, and is tested equal to it."""
