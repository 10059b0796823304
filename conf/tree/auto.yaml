_target_: specpipe.tree.Auto
max_nodes: 47
max_depth: 47
top_k: 10
cost_curve: null # a cost_curve.json to use instead of the one measured on this machine
