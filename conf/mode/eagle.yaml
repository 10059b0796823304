# @package _global_
defaults:
  - override /drafter: eagle
  - override /tree: auto
