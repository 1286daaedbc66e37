"""The networks, their checkpoints and folders, and their forms for inference."""

from .base import VAE, Model
from .burgess import BurgessVAE
from .fcn5 import FCN5
from .folders import load_arrays, load_checkpoints, save_arrays, save_model
from .inputs import InputSpec
from .loading import load_decoder, load_model
from .names import is_model
from .onnx_export import export_onnx
from .snapshots import Snapshots
from .specs import load_metadata, save_metadata
from .taskonomy import TaskonomyEncoder
from .taskonomy_decoder import TaskonomyDecoder
from .world_models import WorldModelsVAE
from .wrapped import wrap_module

__all__ = [
    "FCN5",
    "VAE",
    "BurgessVAE",
    "InputSpec",
    "Model",
    "Snapshots",
    "TaskonomyDecoder",
    "TaskonomyEncoder",
    "WorldModelsVAE",
    "export_onnx",
    "is_model",
    "load_arrays",
    "load_checkpoints",
    "load_decoder",
    "load_metadata",
    "load_model",
    "save_arrays",
    "save_metadata",
    "save_model",
    "wrap_module",
]
