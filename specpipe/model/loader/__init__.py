"""Reads checkpoints: their files, their config.json and their weights."""
