# @package _global_
# Two questions on each of a report, a log and a program of about 1,500 tokens.
defaults:
  - override /task: bench

max_new_tokens: 128
prompts: builtin:long_documents

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      mode: auto,recall,suffix,prompt_lookup
