_target_: specpipe.drafter.External
path: auto # a draft model; auto selects the target's default; null uses supplied drafts only
revision: null
weights: native # or int8
memory: run
