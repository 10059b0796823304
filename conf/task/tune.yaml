_target_: specpipe.task.Tune
minutes: 10 # approximate time budget; it limits the number of prompts and trials
settings: null # values to try for the drafter's keys, such as {factor: [1.0, 2.0]}; null uses the drafter's tuning grid
objective: end_to_end # or decode, ttft, tpot: the fitted config must beat the given one on it
