"""The fused preprocessing operation, its backends and its random draws."""

from .draws import cutout_boxes, id_numbers
from .operation import preprocess
from .transform import Preprocess

__all__ = ["Preprocess", "cutout_boxes", "id_numbers", "preprocess"]
