"""The architectures and hubs. A new one is a file in this folder and a line in a table below."""

from ..base import Model
from .autoencoders.model import DiffusersVAE
from .burgess import BurgessVAE
from .hubs import Hub
from .taskonomy.encoder import TaskonomyEncoder
from .taskonomy.fcn5 import FCN5
from .taskonomy.tasks import load_tasks
from .timm_encoder import TimmEncoder
from .transformers_encoder import TransformersEncoder
from .world_models import CtallecVAE, WorldModelsVAE

# What a checkpoint may hold. Each can be built with no arguments, and by `sized_for`.
ARCHITECTURES: list[type[Model]] = [
    WorldModelsVAE,
    CtallecVAE,
    BurgessVAE,
    FCN5,
    TaskonomyEncoder,
]
# By the prefix of a name such as timm:resnet18.
HUBS = {
    "taskonomy": Hub(load_tasks, argument="TASK", takes_weights=True),
    "timm": Hub(TimmEncoder, takes_weights=True),
    "transformers": Hub(TransformersEncoder),
    "diffusers": Hub(DiffusersVAE, takes_weights=True),
}
