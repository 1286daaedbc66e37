"""Turn image collections into latents: fast, resumable, every input exactly once."""

from importlib.metadata import version
from pkgutil import extend_path

# Python started in a checkout imports this source, and must still find the installed extension.
__path__ = extend_path(__path__, __name__)

from .datasets import open_dataset
from .datasets.loader.ebm import EbmRecipe
from .datasets.loader.loader import Loader
from .errors import PylatentError
from .extraction import extract, verify
from .kernels import Preprocess, cutout_boxes, preprocess
from .models import (
    InputSpec,
    Model,
    Snapshots,
    export_onnx,
    load_arrays,
    load_checkpoints,
    load_decoder,
    load_metadata,
    load_model,
    save_arrays,
    save_metadata,
    save_model,
    wrap_module,
)
from .plots import show
from .store import export, open_store
from .training import train

__version__ = version("pylatent")
__all__ = [
    "EbmRecipe",
    "InputSpec",
    "Loader",
    "Model",
    "Preprocess",
    "PylatentError",
    "Snapshots",
    "cutout_boxes",
    "export",
    "export_onnx",
    "extract",
    "load_arrays",
    "load_checkpoints",
    "load_decoder",
    "load_metadata",
    "load_model",
    "open_dataset",
    "open_store",
    "preprocess",
    "save_arrays",
    "save_metadata",
    "save_model",
    "show",
    "train",
    "verify",
    "wrap_module",
]
