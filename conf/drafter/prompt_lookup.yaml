defaults:
  - suffix
  - _self_

name: prompt_lookup
memory: request
counts: false
max_match: 3
factor: 0.0
offset: 10
