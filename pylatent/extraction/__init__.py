"""Extraction: plan units, then read, encode and write them."""

from .run import extract

__all__ = ["extract"]
