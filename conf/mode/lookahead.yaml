# @package _global_
defaults:
  - override /drafter: lookahead
  - override /tree: lookahead
