# @package _global_
# The speculative speedup on this machine, in about a minute.
defaults:
  - override /task: bench

limit: 8
max_new_tokens: 96
