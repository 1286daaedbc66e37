"""Stores of latents. docs/store.md gives the format."""

from .episodes import Episode
from .exporting import export
from .reader import Field, Store, open_store

__all__ = ["Episode", "Field", "Store", "export", "open_store"]
