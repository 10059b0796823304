"""Runs tests on the AVX-512 BF16 layout and tiles, with the BF16 dot instruction emulated in portable IR."""

import sys

import pytest

from specpipe_kernels.numba_ops import target

target.TARGET, target.BUILD = target.select_target("x86_64", "+avx512f,+avx512bf16"), f"emulated-{target.BUILD}"

from specpipe_kernels.numba_ops import simd, tile  # noqa: E402


def emulate_bf16_dot(b, total, x, weights):
    x = b.bitcast(x, simd.WORDS)
    for widen in (lambda words: b.and_(words, simd.WORDS(-1 << 16))), (lambda words: b.shl(words, simd.WORDS(16))):
        total = simd.emit_fma(b, *(b.bitcast(widen(words), simd.FLOATS) for words in (x, weights)), total)
    return total


tile.emit_bf16_dot = emulate_bf16_dot
sys.exit(pytest.main(sys.argv[1:]))
