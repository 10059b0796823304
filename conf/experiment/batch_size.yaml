# @package _global_
# Speculative speedup by batch size.
defaults:
  - override /task: bench

max_new_tokens: 128

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      runtime.max_batch: 1,2,4,8,16
