"""Runs parts of a graph a slice at a time, so that their widest tensors never exist whole."""
