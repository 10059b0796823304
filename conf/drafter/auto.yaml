defaults:
  - recall
  - _self_

_target_: specpipe.drafter.Auto
path: auto # a head: a file, a directory or a hub id; auto selects the best known head or draft model; null selects none
revision: null
weights: int8 # of the head or draft model; or native
