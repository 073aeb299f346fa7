"""Checkpointing without the compiler, on saved-tensor hooks."""
