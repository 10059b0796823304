_target_: specpipe.drafter.Supplied
memory: run
