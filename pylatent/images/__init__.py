"""Decoding image files, and fitting images to a size."""
