# @package _global_
defaults:
  - override /drafter: token_recycling
  - override /tree: auto
