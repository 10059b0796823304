defaults:
  - medusa
  - _self_

method: eagle
