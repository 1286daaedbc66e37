"""timm:NAME: a timm network without its classifier, with the input that its config states."""

from pathlib import Path
from typing import Any

import torch

from ...errors import import_extra
from ..base import LIBRARIES, InputSpec, Latents
from .hub_files import Repository
from .hubs import HubModel, Unsupported, split_revision

LIBRARIES["timm"] = False
_FITS = {"center": "resize-crop", "squash": "squash"}


class TimmEncoder(HubModel):
    """A timm network, by timm's own name, or from a repository or folder."""

    architecture = "timm"
    weights_name = "model.safetensors"
    cpu_batch_pixels, gpu_batch_pixels = 8 * 224 * 224, 256 * 224 * 224

    def __init__(self, name: str) -> None:
        super().__init__()
        timm, bare = import_extra("timm", "timm"), split_revision(name)[0]
        self.model_args: dict[str, Any] = {}
        wanted = f"a repository or folder that has {self.weights_name}"
        with self.loading(name, f"Name one of timm.list_pretrained(), or {wanted}."):
            place = self.locate(name, is_registered="/" not in bare and timm.is_model(bare))
            if isinstance(place, Repository) and "/" not in place.name:
                self.network = self._registered(timm, place)
            else:
                folder, config = self.fetch(place, check=_refuse_padding)
                self.network = timm.create_model(f"local-dir:{folder}", pretrained=True)
                self.model_args = config.get("model_args") or {}
        # Only now, because timm would overlook missing weights in a model without its classifier.
        if hasattr(self.network, "reset_classifier"):  # the `_enc` models never have a classifier
            self.network.reset_classifier(0)
        rule = timm.data.resolve_model_data_config(self.network)
        channels, height, width = rule["input_size"]
        self.input = InputSpec(
            height, width, channels, mean=rule["mean"], std=rule["std"],
            resize=rule["interpolation"], fit=_FITS[rule["crop_mode"]],
            crop_fraction=rule["crop_pct"],
        )  # fmt: skip

    def _registered(self, timm: Any, place: Repository) -> Any:
        """Download the safetensors file ourselves, since timm would fall back on pickles."""
        config = timm.get_pretrained_cfg(name := place.name)
        if config is None or not config.hf_hub_id:
            raise ValueError("it has no weights on the hub")
        _refuse_padding(config.to_dict())
        stem = Path(config.hf_hub_filename or "model").stem.replace("pytorch_model", "model")
        place.name = config.hf_hub_id
        file = self.fetch_file(place, f"{stem}.safetensors")
        source = {"file": str(file), "custom_load": False}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source)

    def forward(self, x: torch.Tensor) -> Latents:
        """Return the `features`: pooled, or the tokens of a network that does not pool them."""
        return {"features": self.network(x)}

    def recipe(self) -> dict[str, Any]:
        """Add the network's name, its pooling and the arguments that it was built with."""
        config = self.network.pretrained_cfg
        pool = getattr(getattr(self.network, "head", None), "global_pool", None)
        pool = getattr(self.network, "global_pool", pool)
        return super().recipe() | {
            "name": ".".join(filter(None, (config["architecture"], config.get("tag")))),
            "pooling": getattr(pool, "pool_type", pool if isinstance(pool, str) else "default"),
            "options": self.model_args,
        }


def _refuse_padding(config: dict[str, Any]) -> None:
    """Raise if timm pads this model's images. Its settings may be nested, as in config.json."""
    rule = config.get("pretrained_cfg", config)
    mode, fraction = rule.get("crop_mode") or "center", rule.get("crop_pct") or 1
    if mode not in _FITS or fraction > 1:
        setting = f"crop_pct is {fraction}" if mode in _FITS else f"crop_mode is {mode!r}"
        raise Unsupported(
            f"its {setting}, so timm pads its images, which pylatent does not. "
            "Give the network to pylatent.wrap_module, with a rule of your choice."
        )
