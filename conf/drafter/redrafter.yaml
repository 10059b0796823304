defaults:
  - medusa
  - _self_

method: redrafter
