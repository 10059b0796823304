_target_: specpipe.drafter.NgramMod
memory: run # one table for all requests; request gives each its own
load_memory: null # a state file to load at startup
save_memory: null # a state file to write when the run ends
"n": 12 # tokens in a key
size: 4194304 # buckets, at 4 bytes each
n_min: 0 # a shorter draft is dropped
n_max: 16
reset_below: 0.5 # the table is cleared after reset_after consecutive drafts with a lower acceptance rate
reset_after: 3
