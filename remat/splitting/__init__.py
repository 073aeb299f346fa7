"""Splits Dynamo's graph into pieces, each of which is compiled as a graph of its own."""
