"""What remat tells the user about its plans."""
