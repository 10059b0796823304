# @package _global_
defaults:
  - override /drafter: ngram_mod
  - override /tree: auto
