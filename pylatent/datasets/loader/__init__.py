"""`Loader`, which feeds a training loop."""

from .ebm import EbmRecipe
from .loader import Loader, bind_transform

__all__ = ["EbmRecipe", "Loader", "bind_transform"]
