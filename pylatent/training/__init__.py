"""Training a beta-VAE."""

from .run import train

__all__ = ["train"]
