"""One budget for a whole step: over several graphs, the eager code between them, shapes and ranks."""
