"""Extraction: plan units, then read, encode and write them, on one device or many."""

from .run import extract
from .verification import verify

__all__ = ["extract", "verify"]
