device: auto # cpu, cuda or cuda:N
backend: auto # numba on a CPU, triton on a GPU; torch is the reference
dtype: auto # the checkpoint's, or bfloat16, float16, float32
weights: native # or int8, quantised at load
threads: auto
max_batch: auto
