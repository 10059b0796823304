# @package _global_
defaults:
  - override /drafter: recall
  - override /tree: auto
