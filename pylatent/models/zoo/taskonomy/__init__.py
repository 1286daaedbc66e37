"""Taskonomy's encoder and decoders, and their weights."""
