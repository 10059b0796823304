"""Learned draft heads: their specs, checkpoint formats and forward passes. `table.py` lists the kinds."""
