# Lossy: for timing models with random weights.
_target_: specpipe.verifier.Scripted
accepted: 2 # draft tokens accepted per round
