"""Tells how long each kernel takes, and how much scratch space it needs."""
