_target_: specpipe.task.Bench
objective: end_to_end # what the ranking optimizes: end_to_end, decode, ttft or tpot
repeats: 1 # runs of the prompts, each from the same initial state
request_rate: null # Poisson arrivals per second; null starts a request when a slot is free
