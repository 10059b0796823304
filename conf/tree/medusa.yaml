defaults:
  - choices
  - _self_

choices: mc_sim_7b_63
