_target_: specpipe.verifier.Traversal
