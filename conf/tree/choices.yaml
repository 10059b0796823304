_target_: specpipe.tree.Choices
choices: mc_sim_7b_63 # a preset, or a list such as [[0],[1],[0,0]]
max_nodes: null
max_depth: null
