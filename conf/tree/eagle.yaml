defaults:
  - choices
  - _self_

choices: eagle_static_25
