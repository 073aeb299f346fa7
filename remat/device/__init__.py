"""The device that a step runs on: how fast it is, how it hands out memory, and how much is free."""
