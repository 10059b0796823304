# @package _global_
# Recall and suffix matching in one tree, with a request's own prediction where it has one.
defaults:
  - /drafter@drafter.sources.recall: recall
  - /drafter@drafter.sources.suffix: suffix
  - /drafter@drafter.sources.supplied: supplied
  - override /drafter: merged
