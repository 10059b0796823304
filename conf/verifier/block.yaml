_target_: specpipe.verifier.Block
