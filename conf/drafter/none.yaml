_target_: specpipe.drafter.NoDrafter
memory: run
