defaults:
  - greedy
  - _self_

model_defaults: true
