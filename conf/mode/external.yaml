# @package _global_
defaults:
  - override /drafter: external
  - override /tree: auto
