defaults:
  - contiguous
  - _self_

_target_: specpipe.cache.Window
