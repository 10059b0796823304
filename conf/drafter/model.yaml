_target_: specpipe.drafter.DraftModel
path: HuggingFaceTB/SmolLM2-135M-Instruct
revision: null
weights: native # or int8
memory: run
