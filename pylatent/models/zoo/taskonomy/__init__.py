"""Taskonomy's encoder and decoders, its student FCN5, and their weights."""
