# @package _global_
# Every mode that the default model has a drafter for, on the same prompts.
defaults:
  - override /task: bench

max_new_tokens: 128

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      mode: auto,recall,suffix,prompt_lookup,ngram_mod,token_recycling,lookahead,external,medusa,redrafter,eagle,dflash
