"""The FX passes: from a joint graph to a problem, and from a schedule to two graphs."""
