"""Pictures of sources, reconstructions and stores."""

from .picture import show

__all__ = ["show"]
