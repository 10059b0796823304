"""Trains a draft head: the target generates data, and the head is distilled from the target's hidden states on it."""
