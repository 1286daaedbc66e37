"""Turn image collections into latents: fast, resumable, every input exactly once."""

from importlib.metadata import version
from pkgutil import extend_path

# Python started in a checkout imports this source, and must still find the installed extension.
__path__ = extend_path(__path__, __name__)

from .datasets import open_dataset
from .errors import PylatentError
from .extraction import extract
from .kernels import Preprocess, cutout_boxes, preprocess
from .models import load_model
from .store import export, open_store

__version__ = version("pylatent")
__all__ = [
    "Preprocess",
    "PylatentError",
    "cutout_boxes",
    "export",
    "extract",
    "load_model",
    "open_dataset",
    "open_store",
    "preprocess",
]
