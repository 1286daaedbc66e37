"""Stores of latents. docs/reading.md shows their use, and docs/store.md gives the format."""

from .episodes import Episode
from .exporting import export
from .fields import Field
from .reader import Store, open_store

__all__ = ["Episode", "Field", "Store", "export", "open_store"]
