_target_: specpipe.task.Report
trace: null # the id of a traced prompt, to show its rounds
objective: null # end_to_end, decode, ttft or tpot; null takes the jobs' own
