_target_: specpipe.verifier.Rejection
