"""Describes a joint graph: its nodes, its two passes, and what the policy said of each op."""
