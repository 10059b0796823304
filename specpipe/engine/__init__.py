"""Schedules requests and steps the runner, on token ids only."""
