"""The glue to torch.compile: compilers, caches, and holding a budget to what they really do."""
