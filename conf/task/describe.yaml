_target_: specpipe.task.Describe
