"""Captions and other metadata of images: from files beside them, and from tables."""
