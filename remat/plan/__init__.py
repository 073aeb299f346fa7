"""Decides what runs when, over plain data. Nothing here imports torch."""
