"""Compiles a plan with Inductor, which has to be kept to it and then checked."""
