"""Reading checkpoints, and the specs.json beside them. Nothing here names an architecture."""
