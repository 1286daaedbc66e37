"""Sources of images."""

from .base import Dataset, Input
from .opening import open_dataset

__all__ = ["Dataset", "Input", "open_dataset"]
