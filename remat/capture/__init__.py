"""Prepares one of Dynamo's graphs for tracing, and asks the policy about each of its ops."""
