_target_: specpipe.tree.LookaheadTree
max_nodes: null
max_depth: null
cost_curve: null
