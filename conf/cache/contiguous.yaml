_target_: specpipe.cache.Contiguous
max_length: null # maximum sequence length; null is the model's context length, or what fits in memory
reuse: true # prefix caching: resume from the cached state of an earlier request with the same leading tokens
