"""timm:NAME: a timm network without its classifier, under timm's own evaluation transform."""

from pathlib import Path
from typing import Any

import torch

from ...errors import PylatentError, cause, import_extra
from ..base import Model
from ..inputs import InputSpec
from ..names import regular_file
from .hubs import CONFIG, Location, locate, read_config, without_source

_WEIGHTS = "model.safetensors"
_FITS = {"center": "resize-crop", "squash": "squash"}


class TimmEncoder(Model):
    """`name` is timm's own, a repository on the Hugging Face hub, or a folder saved for it."""

    architecture = "timm"
    capturable = False

    def __init__(self, name: str) -> None:
        super().__init__()
        timm = import_extra("timm", "timm")
        try:
            bare = without_source(name)
            location = locate("timm", name, "/" not in bare and timm.is_model(bare))
            self.network, self.file, self.options = _pretrained(timm, location)
        except Exception as error:  # timm and the hub's client raise many kinds
            raise PylatentError(
                f"timm:{name}: cannot be loaded ({cause(error)}). Name one of "
                f"timm.list_pretrained(), or a repository or folder that has {_WEIGHTS}."
            ) from error
        self.notes = location.notes
        # Only now, because timm would overlook missing weights in a model without its classifier.
        self.network.reset_classifier(0)
        rule = timm.data.resolve_model_data_config(self.network)
        if rule["crop_mode"] not in _FITS:
            raise PylatentError(
                f"timm:{name}: fits images by {rule['crop_mode']!r}, which pylatent does not. "
                "Give the network to pylatent.wrap_module, with a rule of your choice."
            )
        channels, height, width = rule["input_size"]
        fitting = rule["interpolation"], _FITS[rule["crop_mode"]], rule["crop_pct"]
        self.input = InputSpec(height, width, channels, rule["mean"], rule["std"], *fitting)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"features": self.network(x)}

    def batch_size_on(self, device: torch.device) -> int:
        return self._frames_in(8 * 224**2 if device.type == "cpu" else 256 * 224**2)

    def recipe(self) -> dict[str, Any]:
        config = self.network.pretrained_cfg
        pool = getattr(getattr(self.network, "head", None), "global_pool", None)
        pool = getattr(self.network, "global_pool", pool)
        return super().recipe() | {
            "name": ".".join(filter(None, (config["architecture"], config.get("tag")))),
            "pooling": getattr(pool, "pool_type", pool if isinstance(pool, str) else "default"),
            "options": self.options,
        }


def _pretrained(timm: Any, location: Location) -> tuple[Any, Path, dict[str, Any]]:
    """The weights are always a safetensors file, since timm would fall back on pickles."""
    download = import_extra("huggingface_hub", "timm").hf_hub_download
    name, folder, _ = location
    if folder is None and "/" not in name:
        config = timm.get_pretrained_cfg(name)
        if config is None or not config.hf_hub_id:
            raise ValueError("it has no weights on the hub")
        stem = Path(config.hf_hub_filename or _WEIGHTS).stem.replace("pytorch_model", "model")
        file = Path(download(config.hf_hub_id, f"{stem}.safetensors"))
        source = {"file": str(file), "custom_load": False}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source), file, {}
    if folder is None:
        download(name, CONFIG)
        folder = Path(download(name, _WEIGHTS)).parent
    if not regular_file(folder / _WEIGHTS).exists():
        raise ValueError(f"it has no {_WEIGHTS}, and pickled weights are never loaded")
    options = read_config(folder).get("model_args") or {}
    network = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return network, folder.resolve() / _WEIGHTS, options
