"""Moves tensors off their device and back, for the compiled and the eager path alike."""
