# @package _global_
# Trains the shipped dflash head. The heads share their training data.
defaults:
  - override /task: train
  - override /mode: dflash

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
  epochs: 1.0
  steps: 3
  batch_tokens: 1024
