"""Sources of images."""

from .dataset import Dataset
from .input import Input
from .opening import open_dataset

__all__ = ["Dataset", "Input", "open_dataset"]
