# @package _global_
# Acceptance length by sampling temperature.
defaults:
  - override /task: bench

max_new_tokens: 128
seed: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      logits.temperature: 0.0,0.3,0.7,1.0
