"""`extract` and `verify`. pipeline.py is the main loop, and session.py is what surrounds it."""

from .api import extract
from .verification import verify

__all__ = ["extract", "verify"]
