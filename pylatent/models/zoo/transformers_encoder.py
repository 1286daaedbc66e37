"""transformers:NAME: the vision part of a DINOv2, ViT, CLIP, SigLIP or ResNet checkpoint."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...common.accounting import some_of
from ...errors import import_extra
from ..base import LIBRARIES, Latents
from ..inference.copies import map_weights
from ..inference.identity import weights_hash
from .hub_encoder import HubEncoder, on_first_token
from .hubs import CONFIG, Unsupported
from .transformers_input import find_processor, input_spec

LIBRARIES["transformers"] = True

Tensors = tuple[torch.Tensor, torch.Tensor]  # the embedding, and the last layer's tokens


def _dinov2(network: Any, x: torch.Tensor) -> Tensors:
    tokens = network(x).last_hidden_state
    return tokens[:, 0], tokens


def _vit(network: Any, x: torch.Tensor) -> Tensors:
    """Not its pooler_output, whose further layer classifiers lack and DINO never trained."""
    tokens = network(x, interpolate_pos_encoding=True).last_hidden_state
    return tokens[:, 0], tokens


def _projected(network: Any, x: torch.Tensor) -> Tensors:
    output = network(x, interpolate_pos_encoding=True)
    return output.image_embeds, output.last_hidden_state


def _pooled(network: Any, x: torch.Tensor) -> Tensors:
    output = network(x, interpolate_pos_encoding=True)
    return output.pooler_output, output.last_hidden_state


def _resnet(network: Any, x: torch.Tensor) -> Tensors:
    """Pass over its check of the channels, which would stop it from being traced and fused."""
    for layer in network.embedder.embedder, network.embedder.pooler, *network.encoder.stages:
        x = layer(x)
    return network.pooler(x).flatten(1), x.flatten(2).transpose(1, 2)


class Family(NamedTuple):
    """How to build and run the vision part of one kind of checkpoint."""

    network: str  # its class in transformers
    processor: str  # the image processor of a checkpoint that names none
    run: Callable[[Any, torch.Tensor], Tensors]
    class_tokens: int  # which come before any registers and the patches
    options: Mapping[str, Any] = {}  # for its class


# By `model_type`, without the "_vision_model" of a tower that was saved alone.
FAMILIES = {
    "dinov2": Family("Dinov2Model", "Bit", _dinov2, 1),
    "dinov2_with_registers": Family("Dinov2WithRegistersModel", "Bit", _dinov2, 1),
    "vit": Family("ViTModel", "ViT", _vit, 1, {"add_pooling_layer": False}),
    "clip": Family("CLIPVisionModelWithProjection", "CLIP", _projected, 1),
    "siglip": Family("SiglipVisionModel", "Siglip", _pooled, 0),
    "resnet": Family("ResNetModel", "ConvNext", _resnet, 0),
}
_UNPROJECTED_CLIP = Family("CLIPVisionModel", "CLIP", _pooled, 1)
# The other tower, the heads of tasks, and what no embedding is computed from.
_OTHER_PARTS = re.compile(
    r"\b(text_model|text_projection|logit_scale|logit_bias|classifier|decoder|pooler|mask_token)\b"
    r"|position_ids$"
)
# A config may also ask for hooks, tuples, another file, or a kernel that is code from the hub.
_PLAIN = {
    "output_hidden_states": False, "output_attentions": False, "return_dict": True,
    "_attn_implementation": None, "transformers_weights": None,
}  # fmt: skip


class TransformersEncoder(HubEncoder):
    """A transformers vision network from a repository or folder, with its processor's rule."""

    architecture = "transformers"
    cpu_batch_pixels = 4 * 224 * 224  # more is no faster

    def __init__(self, name: str) -> None:
        super().__init__()
        library = import_extra("transformers", "transformers")
        wanted = f"a repository or folder that has {CONFIG} and {self.weights_name}"
        with self.loading(name, f"Name {wanted}."):
            place = self.locate(name)
            saved = (found := self.fetch_config(place)).read_json()
            self.model_type, self.family = self._family_of(saved)
            kind = getattr(library, self.family.network)
            with _quiet(library.logging):
                config = _vision_config(library, kind, saved)
            processor = find_processor(place, found.name.removesuffix(CONFIG))
            self.input = input_spec(processor, self.family.processor, config.num_channels)
            self.fetch_weights(place)
            with _quiet(library.logging):
                self.network = self._loaded(kind, config)
        self.first_patch = self.family.class_tokens + getattr(config, "num_register_tokens", 0)
        self.use_patch_size(getattr(config, "patch_size", 1))

    def _family_of(self, saved: dict[str, Any]) -> tuple[str, Family]:
        model_type = str(saved.get("model_type")).removesuffix("_vision_model")
        if "model_type" not in saved:
            raise Unsupported(
                f"its {CONFIG} has no model_type, so transformers did not save it. "
                "Try the prefix timm: or diffusers:."
            )
        if not (family := FAMILIES.get(model_type)):
            raise Unsupported(
                f"its model_type is {saved['model_type']}, and pylatent knows "
                f"{', '.join(FAMILIES)}. Give the network to pylatent.wrap_module."
            )
        if saved.get("quantization_config"):
            raise Unsupported("its weights are quantised. Name the checkpoint that it was made of.")
        title = f"transformers:{self.name}"
        if saved.get("auto_map"):
            self.notes += (f"{title}: its own code was not run. It is transformers' {model_type}.",)
        classes = set(saved.get("architectures") or ())
        if classes & {"CLIPVisionModel", "CLIPForImageClassification"}:
            family = _UNPROJECTED_CLIP
            self.notes += (
                f"{title}: was saved without CLIP's projection, so its features are the pooled "
                "token, and cannot be compared with those of texts.",
            )
        return model_type, family

    def _loaded(self, kind: Any, config: Any) -> Any:
        """Hand over tensors: from a folder, transformers may choose other files, even pickles."""
        state = self.read_weights()
        network, report = kind.from_pretrained(
            None, config=config, state_dict=state, dtype=torch.float32, use_kernels=False,
            ignore_mismatched_sizes=True, output_loading_info=True, **self.family.options,
        )  # fmt: skip
        # transformers itself only warns, and leaves random weights in their place.
        for fault, keys in (
            ("missing keys", report["missing_keys"]),
            ("keys of the wrong shape", [key for key, *_ in report["mismatched_keys"]]),
            (
                "unexpected keys",
                [x for x in report["unexpected_keys"] if not _OTHER_PARTS.search(x)],
            ),
        ):
            if keys:
                raise ValueError(f"{fault}: {some_of(sorted(keys))}")
        map_weights(network, torch.clone)  # off the mapped file, which a trainer may write again
        return network

    def forward(self, x: torch.Tensor) -> Latents:
        """Return the `features`, and the last layer's `patches` if they are wanted."""
        features, tokens = self.family.run(self.network, x)
        if not self.wants_patches:
            return {"features": features}
        return {"features": features, "patches": tokens[:, self.first_patch :]}

    def skip_unused_work(self) -> None:
        """Run the last layer's MLP on the class token alone, if no other token is wanted."""
        if self.family.class_tokens and not self.wants_patches:
            for layer in [x for x in self.network.modules() if hasattr(x, "mlp")][-1:]:
                layer.mlp = on_first_token(layer.mlp)

    def weights_hash(self) -> str:
        """Hash the weights without their names, which change between releases of transformers."""
        return weights_hash(self, by_name=False)

    def recipe(self) -> dict[str, Any]:
        """Add the kind of network."""
        return super().recipe() | {"name": self.model_type}


def _vision_config(library: Any, kind: Any, saved: dict[str, Any]) -> Any:
    whole = library.CONFIG_MAPPING[saved["model_type"]].from_dict(saved)
    config = (
        getattr(whole, "vision_config", whole) if type(whole) is not kind.config_class else whole
    )
    if hasattr(whole, "projection_dim"):  # the tower's own is often a stale default
        config.projection_dim = whole.projection_dim
    if not getattr(config, "vision_use_head", True):
        raise Unsupported(
            "its vision_use_head is false, so it has no embedding. "
            "Give the network to pylatent.wrap_module."
        )
    config.update(_PLAIN)
    return config


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Hide transformers' progress bar, and its report, whose findings are errors here."""
    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if has_bar:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()
