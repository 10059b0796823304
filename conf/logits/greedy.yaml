temperature: null # null and 0 are greedy; top_k, top_p and min_p need it to be set
top_k: null
top_p: null
min_p: null
model_defaults: false # whether the four keys above default to the checkpoint's generation_config.json
ignore_model_keys: false # keys of generation_config.json to ignore, or true for all
repetition_penalty: null # null: the checkpoint's
penalize_prompt: null # whether the repetition penalty covers the prompt too; null: only the checkpoint's does
presence_penalty: 0.0
frequency_penalty: 0.0
logit_bias: null # {token id: bias}
bad_words: [] # strings, or lists of token ids
suppress_tokens: null # token ids; null: the checkpoint's
min_new_tokens: null # null: the checkpoint's
ignore_eos: false
json_schema: null # a schema, or a .json file
regex: null
grammar: null # Lark or GBNF, or a .lark or .gbnf file
repetition_ngram:
  size: 0
  threshold: 0
  window: 1024
logprobs: null # true, or the number of top tokens to report
prompt_logprobs: null # likewise for the prompt's tokens
processed_logprobs: false
custom: {} # name: {_target_: module.callable}
order:
  - grammar
  - custom
  - logit_bias
  - repetition_penalty
  - presence_penalty
  - frequency_penalty
  - bad_words
  - min_new_tokens
  - ignore_eos
  - temperature
  - top_k
  - top_p
  - min_p
