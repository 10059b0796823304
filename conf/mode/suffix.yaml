# @package _global_
defaults:
  - override /drafter: suffix
  - override /tree: auto
