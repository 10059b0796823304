# The command line overrides an experiment, which overrides a mode.
defaults:
  - _self_
  - model: smollm2-360m
  - runtime: auto
  - drafter: none
  - tree: auto
  - verifier: match
  - logits: greedy
  - cache: paged
  - task: generate
  - mode: auto
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

prompt: null # text, or - for standard input
prediction: null # with mode=external: the predicted output, used as draft tokens
prompts: null # a JSONL, JSON, CSV or .txt file
prompt_template: null # a format string over a record's fields, such as "{context}\n\n{question}"
system: null
chat_template: true
tools: null # a list of JSON schemas of functions, for the chat template
chat_template_kwargs: {} # variables for the chat template, such as enable_thinking
continue_final_message: false # whether the answer continues the last message
limit: null # the maximum number of prompts
max_turns: null # the maximum number of turns per prompt
max_new_tokens: 256
stop: null # a string or a list of them
stop_token_ids: []
n: 1 # samples for each prompt
trace: false # record and show each round's tree
seed: null # null draws a random seed and records it
output_dir: ${unique_output_dir:}

hydra:
  output_subdir: null
  job:
    name: specpipe
    chdir: false
  callbacks:
    sweep:
      _target_: specpipe.task.sweep.Sweep
  run:
    dir: .
  sweep:
    dir: ${output_dir}
  help:
    app_name: specpipe
    template: |
      specpipe: speculative decoding with the same tokens as autoregressive decoding.

        specpipe prompt="Why is the sky blue?" mode=eagle
        specpipe prompts=questions.jsonl max_new_tokens=128 output_dir=out
        specpipe prompt="Write a haiku." mode=external logits.temperature=0.7 seed=1
        specpipe prompt="Count to twenty." trace=true output_dir=counting
        specpipe -m task=bench mode=recall,dflash tree.max_nodes=4,16 output_dir=sweep
        specpipe task=report output_dir=sweep
        specpipe task=tune mode=suffix prompts=questions.jsonl output_dir=fit
        specpipe experiment=fit/tuned.yaml
        specpipe experiment=all_modes

      Groups, chosen with group=option:

      $APP_CONFIG_GROUPS
      Keys, set with key=value:

      $CONFIG
