"""Lowers a joint graph to the planner's problem, and emits its solution as two graphs."""
