"""The `model` group: one decoder for all families, described by a `ModelSpec` that is read from the checkpoint."""
