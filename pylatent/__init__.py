"""Turn image collections into latents: fast, resumable, every input exactly once.

Each name is imported when it is first used, since torch takes seconds and reading a store or
printing help needs none of it.
"""

import importlib
import pkgutil
import typing

# Python started in a checkout imports this source, and must still find the installed extension.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__: str

if typing.TYPE_CHECKING:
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

# Each public name's module, unless that is `models`.
_MODULES = {
    "EbmRecipe": "datasets.loader.ebm",
    "Loader": "datasets.loader.loader",
    "Preprocess": "kernels",
    "PylatentError": "errors",
    "cutout_boxes": "kernels",
    "export": "store",
    "extract": "extraction",
    "open_dataset": "datasets",
    "open_store": "store",
    "preprocess": "kernels",
    "show": "plots",
    "train": "training",
    "verify": "extraction",
}


def _submodules() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_submodules(), "__version__"})


if not typing.TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name):
        if name in __all__:
            module = importlib.import_module(f".{_MODULES.get(name, 'models')}", __name__)
            globals()[name] = getattr(module, name)
        elif name == "__version__":
            globals()[name] = importlib.import_module("importlib.metadata").version(__name__)
        elif name[:1] != "_" and name in _submodules():
            return importlib.import_module(f".{name}", __name__)
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]
