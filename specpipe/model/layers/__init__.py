"""Decoder layers. Each owns its weights, its state spec and its forward pass."""
