# @package _global_
defaults:
  - override /drafter: medusa
  - override /tree: auto
