# @package _global_
# Speedup by the number of draft nodes on this machine.
defaults:
  - override /task: bench
  - override /tree: dynamic

max_new_tokens: 128

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      tree.max_nodes: 1,2,4,8,16,32
