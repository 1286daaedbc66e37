"""Reading checkpoints and writing model folders."""
