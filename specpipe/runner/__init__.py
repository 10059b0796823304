"""Runs a step on the device. It is the only caller of the stages."""
