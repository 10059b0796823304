_target_: specpipe.task.Train
minutes: 30 # time budget for data generation and training; with null, only tokens and epochs limit them
writing_share: 0.5 # the fraction of minutes for data generation
tokens: null # stop data generation at this many output tokens
data_dir: null # the training data directory, which several heads can share; null is output_dir/data
epochs: 8 # at most
steps: null # the draft depths that are trained; null is 3 for EAGLE and ReDrafter, and 4 for the others
vocabulary: 8192 # the draft vocabulary size; it contains the most frequent tokens
mlp_ratio: 1.0 # EAGLE and DFlash: the width of the MLPs together, in hidden sizes
batch_tokens: 2048
learning_rate: null # 0.005 for EAGLE and ReDrafter, and 0.01 for the others
install: true # copy the head to where drafter.path=auto finds it
export: false # also write an EAGLE head in the layout of vLLM and SGLang
