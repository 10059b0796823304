# @package _global_
max_new_tokens: 1000000 # the context is the limit

task:
  _target_: specpipe.task.Chat
