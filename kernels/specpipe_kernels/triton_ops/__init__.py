"""Row-invariant GPU kernels."""
