"""The networks, their checkpoints and folders, and their forms for inference."""

from .base import VAE, Model
from .checkpoints.specs import load_metadata, save_metadata
from .inputs import InputSpec
from .loading import load_decoder, load_model
from .names import is_model
from .onnx_export import export_onnx
from .saving import Snapshots, load_arrays, load_checkpoints, save_arrays, save_model
from .zoo.burgess import BurgessVAE
from .zoo.taskonomy.decoder import TaskonomyDecoder
from .zoo.taskonomy.encoder import TaskonomyEncoder
from .zoo.taskonomy.fcn5 import FCN5
from .zoo.world_models import WorldModelsVAE
from .zoo.wrapped import wrap_module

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
