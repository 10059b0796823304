_target_: specpipe.tree.Dynamic
max_nodes: 16
max_depth: 16
top_k: 10
