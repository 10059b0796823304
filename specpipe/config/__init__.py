"""The Hydra boundary: converts arguments and YAML to validated settings and constructed components."""
