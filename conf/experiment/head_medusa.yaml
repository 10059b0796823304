# @package _global_
# Trains the shipped medusa head. The heads share their training data.
defaults:
  - override /task: train
  - override /mode: medusa

seed: 1
max_new_tokens: 192
runtime:
  weights: int8 # for faster data generation
  max_batch: 48
task:
  minutes: null
  data_dir: outputs/head_text
  install: false
  tokens: 600000
  epochs: 2.5
  vocabulary: 16384
  steps: 3
  learning_rate: 0.005
