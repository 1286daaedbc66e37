"""The networks, and reading their checkpoints."""

from .base import VAE, Model
from .inputs import InputSpec
from .loading import load_model

__all__ = ["VAE", "InputSpec", "Model", "load_model"]
