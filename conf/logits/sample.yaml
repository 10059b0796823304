defaults:
  - greedy
  - _self_

temperature: 1.0
