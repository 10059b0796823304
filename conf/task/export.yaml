_target_: specpipe.task.Export
engine: specpipe # or vllm, sglang, trtllm, llama.cpp
objective: null # what picks a sweep's winner; null takes the jobs' own
