_target_: specpipe.drafter.Learned
method: medusa
path: auto # a file, a directory or a hub id; auto selects the best known head for the model
revision: null
weights: int8 # or native
memory: run # or request: the lifetime of the calibration weights
