# @package _global_
defaults:
  - override /drafter: redrafter
  - override /tree: beam
