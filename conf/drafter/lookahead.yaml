_target_: specpipe.drafter.Lookahead
memory: run # or request
load_memory: null # a state file to load at startup
save_memory: null # a state file to write when the run ends
window: auto # W, the Jacobi window width
ngram: auto # N, the n-gram size
guesses: auto # G, the maximum number of verified n-grams
pool_from_prompt: true
