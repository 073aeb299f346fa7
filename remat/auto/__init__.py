"""Keeps a model within a budget without the compiler, by choosing how to checkpoint each block."""
