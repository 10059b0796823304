# @package _global_
defaults:
  - override /logits: model

max_new_tokens: 1000000 # the context is the limit

task:
  _target_: specpipe.task.Serve
  host: 127.0.0.1 # any other than loopback needs API keys in $SPECPIPE_API_KEYS
  port: 8000 # 0 takes a free one
  served_model_name: null # null takes model.path
  allowed_hosts: [] # the Host headers that are accepted beside those of loopback
  max_queue: 1024 # sequences beyond runtime.max_batch
  max_body_mb: 4
  drain_seconds: 300 # how long running requests may take after SIGTERM
