"""Fused, row-invariant CPU kernels, generated for the processor at hand."""
