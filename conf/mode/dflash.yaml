# @package _global_
defaults:
  - override /drafter: dflash
  - override /tree: auto
