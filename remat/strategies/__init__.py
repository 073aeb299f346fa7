"""Chooses which of a model's layers to checkpoint eagerly."""
