"""Listing a source, and what the names of its files show."""
