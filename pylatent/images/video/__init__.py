"""Video files: their containers, their frames in order, and those frames as RGB."""
