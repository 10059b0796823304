_target_: specpipe.verifier.Match
