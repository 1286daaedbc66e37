"""Sources of images."""

from .base import Dataset, Input
from .formats import open_dataset

__all__ = ["Dataset", "Input", "open_dataset"]
