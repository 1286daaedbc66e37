"""Sources of images."""

from .base import Input
from .dataset import Dataset
from .opening import open_dataset

__all__ = ["Dataset", "Input", "open_dataset"]
