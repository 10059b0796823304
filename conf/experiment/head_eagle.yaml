# @package _global_
# Trains the shipped eagle head. Its training data is shared with the other recurrent head.
defaults:
  - override /task: train
  - override /mode: eagle

seed: 1
max_new_tokens: 192
runtime:
  weights: int8 # for faster data generation
  max_batch: 48
task:
  minutes: null
  data_dir: outputs/long_head_text
  install: false
  tokens: 1700000
  epochs: 3.0
  vocabulary: 12288
  batch_tokens: 4096
