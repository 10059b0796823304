defaults:
  - recall
  - _self_

name: token_recycling
last_token_only: true
step_size: 0.0
