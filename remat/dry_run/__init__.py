"""Answers `remat.explain`: plans a step on fake tensors, without running it or allocating anything."""
