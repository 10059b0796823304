# @package _global_
defaults:
  - override /drafter: prompt_lookup
  - override /tree: auto
