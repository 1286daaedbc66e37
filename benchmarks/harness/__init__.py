"""What the sections share: timing, the models and runtimes, and the JSON of results."""
