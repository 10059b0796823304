_target_: specpipe.drafter.Recall
memory: run # or request
load_memory: null # a state file to load at startup
save_memory: null # a state file to write when the run ends
prompt_rows: 0 # also learn from the target's logits at this many final prompt positions
step_size: 0.02 # the SGD step size of the online calibration
last_token_only: false
