"""The `remat` command."""
