# Lossy: the output does not follow the target's distribution.
_target_: specpipe.verifier.Typical
epsilon: 0.09
alpha: 0.3
