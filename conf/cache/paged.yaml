defaults:
  - contiguous
  - _self_

_target_: specpipe.cache.Paged
max_tokens: null # size of the shared page pool; null is what the batch can use, or what fits in memory
keep_mb: 512 # memory for the prefix cache entries of finished requests
