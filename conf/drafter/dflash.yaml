defaults:
  - medusa
  - _self_

method: dflash
