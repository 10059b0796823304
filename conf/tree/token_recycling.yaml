defaults:
  - choices
  - _self_

choices: token_recycling
