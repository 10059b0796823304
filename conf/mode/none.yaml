# @package _global_
defaults:
  - override /drafter: none
