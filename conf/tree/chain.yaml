_target_: specpipe.tree.Chain
# The length is the minimum of these, or 4 if neither is set.
max_nodes: null
max_depth: null
