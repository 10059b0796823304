_target_: specpipe.tree.Beam
width: 4
max_depth: 4 # the beam length, excluding the root
max_nodes: null
