# @package _global_
# The fastest lossless configuration for the model.
defaults:
  - override /drafter: auto
  - override /tree: auto
