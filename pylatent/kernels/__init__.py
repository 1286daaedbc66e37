"""The fused preprocessing operation, its backends and its random draws."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)  # see pylatent/__init__.py

from .draws import cutout_boxes, id_numbers
from .operation import preprocess
from .transform import Preprocess

__all__ = ["Preprocess", "cutout_boxes", "id_numbers", "preprocess"]
