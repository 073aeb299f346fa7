"""Takes one graph from capture to a compiled plan. `driver.py` is the place to start."""
