_target_: specpipe.drafter.Suffix
memory: run # request excludes earlier outputs
load_memory: null # a state file to load at startup
save_memory: null # a state file to write when the run ends
corpus: null # a text file, or JSONL with a "text" on each line
max_match: 64
factor: 1.0 # a match of length m drafts at most factor * m + offset tokens
offset: 0
min_prob: 0.1
counts: true # false copies the first of the longest matches
max_tokens: 524288 # the capacity of the index of earlier outputs
