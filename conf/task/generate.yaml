_target_: specpipe.task.Generate
workers: null # distribute the prompts over this many workers of a Ray cluster
address: auto # the Ray cluster's address
