"""Finds the state that a region can reach, and rewinds it for the region's replay."""
