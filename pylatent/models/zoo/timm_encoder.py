"""timm:NAME: a timm network without its classifier, with the input that its config states."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import torch

from ...common.accounting import some_of
from ...errors import PylatentError, import_extra
from ..base import LIBRARIES, InputSpec, Latents
from ..checkpoints.read import Checkpoint, Name, split_member
from ..inference.copies import in_eval_mode, shallow_copy
from ..outputs import Fields
from .hub_encoder import HubEncoder, on_first_token
from .hub_files import Repository, local_folder_of
from .hubs import Unsupported, split_revision
from .timm_checkpoint import TimmCheckpoint

LIBRARIES["timm"] = False
_FITS = {"center": "resize-crop", "squash": "squash"}
# The files of timm whose networks can interpolate their positions for each batch.
_INTERPOLATING = ("deit", "eva", "vision_transformer", "vision_transformer_hybrid")
_NORMS_WITH_ACTIVATION = {
    "BatchNormAct2d": torch.nn.BatchNorm2d,
    "GroupNormAct": torch.nn.GroupNorm,
}
_MAX_STRIDE = 64  # of a network's last layer, in pixels


class TimmEncoder(HubEncoder):
    """A timm network, by timm's own name, or from a repository or folder.

    With `weights`, a user's checkpoint, only the architecture comes from there.
    """

    architecture = "timm"

    def __init__(self, name: str, weights: Name | None = None) -> None:
        super().__init__()
        timm, bare = import_extra("timm", "timm"), split_revision(name)[0]
        own = None if weights is None else self._read(weights)
        self.model_args: dict[str, Any] = {}
        wanted = f"a repository or folder that has {self.weights_name}"
        with self.loading(name, f"Name one of timm.list_pretrained(), or {wanted}."):
            place = self.locate(name, is_registered="/" not in bare and timm.is_model(bare))
            if isinstance(place, Repository) and "/" not in place.name:
                source = own.tagged(bare) if own else bare
                config = timm.get_pretrained_cfg(source)
                saved = {"architecture": bare} | (config.to_dict() if config else {})
                fetch: Callable[[], object] = partial(self._fetch_registered, place, saved)
            else:
                found = self.fetch_config(place)
                source, saved = f"local-dir:{local_folder_of([found])}", found.read_json()
                if "architecture" not in saved:
                    raise Unsupported(
                        "its config.json has no architecture, so timm did not save it. "
                        "Try the prefix transformers: or diffusers:."
                    )
                self.model_args = saved.get("model_args") or {}
                fetch = partial(self.fetch_weights, place)
            _refuse_padding(saved.get("pretrained_cfg", saved) | (own.input_options if own else {}))
            create = partial(_create, timm, source, saved["architecture"])
            if own:
                self._load_own(own, create)
            else:
                fetch()
                self._load_fetched(create)
            self._set_input(
                timm.data.resolve_model_data_config(self.network, own and own.input_options)
            )

    def _read(self, weights: Name) -> TimmCheckpoint:
        file, member = split_member(weights)
        if not file.is_file():
            raise PylatentError(f"{file}: is not a file. Give `weights` the checkpoint itself.")
        self.file, self.checkpoint = cast(Path, file.resolve()), Checkpoint(file.resolve(), member)
        return TimmCheckpoint(Checkpoint(file, member))

    def _fetch_registered(self, place: Repository, config: dict[str, Any]) -> None:
        """Download the safetensors file ourselves, since timm would fall back on pickles."""
        if not config.get("hf_hub_id"):
            raise ValueError("it has no weights on the hub")
        place.name = config["hf_hub_id"]
        stem = Path(config.get("hf_hub_filename") or "model").stem.replace("pytorch_model", "model")
        self.fetch_file(place, f"{stem}.safetensors")

    def _load_own(self, own: TimmCheckpoint, create: Callable[..., Any]) -> None:
        try:
            self.network = own.network(create)
        except PylatentError as error:  # which names the file and the remedy
            raise Unsupported(*error.args) from None
        self.notes += own.notes

    def _load_fetched(self, create: Callable[..., Any]) -> None:
        weights = self.read_weights()
        state = {"state_dict": weights, "source": "", "custom_load": False}
        self.network = create(pretrained=True, pretrained_cfg_overlay=state)
        del self.network.pretrained_cfg["state_dict"]
        # Only now, because timm would overlook missing weights in a model without its classifier.
        if hasattr(self.network, "reset_classifier"):  # the `_enc` models never have a classifier
            self.network.reset_classifier(0)
        if "num_classes" in self.model_args:  # which makes it overlook them too
            missing = self.network.state_dict().keys() - weights.keys()
            if missing := {key for key in missing if not key.endswith(".num_batches_tracked")}:
                raise ValueError(f"missing keys: {some_of(sorted(missing))}")

    def _set_input(self, rule: dict[str, Any]) -> None:
        channels, height, width = rule["input_size"]
        self.input = InputSpec(
            height, width, channels, mean=rule["mean"], std=rule["std"],
            resize=rule["interpolation"], fit=_FITS[rule["crop_mode"]],
            crop_fraction=rule["crop_pct"],
        )  # fmt: skip
        embed: Any = getattr(self.network, "patch_embed", None)
        if getattr(self.network, "dynamic_img_size", False) and not embed.dynamic_img_pad:
            self.use_patch_size(embed.feat_ratio(as_scalar=False))
            if height % self.size_step or width % self.size_step:  # as 384 by patches of 14
                embed.img_size = None  # or it would refuse its own size

    def with_outputs(self, fields: Fields | None = None, normalize: bool | None = None) -> Self:
        """Also refuse `patches` of the few networks that do not say which tokens those are."""
        twin = super().with_outputs(fields, normalize)
        if twin.wants_patches and not self.wants_patches:
            height, width, _ = self.input.shape
            grids = {
                rounded(height / stride) * rounded(width / stride)
                for stride in range(1, _MAX_STRIDE + 1)
                for rounded in (math.floor, math.ceil)
            }
            with suppress(AttributeError):  # its last layer gives several tensors
                if in_eval_mode(twin).run_on_blanks(self.input)["patches"].shape[1] in grids:
                    return twin
            raise PylatentError(
                f"`fields`: the last layer of timm:{self.name} is not one grid of patches. Leave "
                "out patches, or give the network to pylatent.wrap_module."
            )
        return twin

    def forward(self, x: torch.Tensor) -> Latents:
        """Return the `features`: pooled, or the tokens of a network that does not pool them."""
        if not self.wants_patches:
            return {"features": self.network(x)}
        last = self.network.forward_features(x)
        if last.ndim == 3:
            patches = last[:, getattr(self.network, "num_prefix_tokens", 0) :]
        elif getattr(self.network, "output_fmt", "NCHW") == "NHWC":
            patches = last.flatten(1, 2)
        else:
            patches = last.flatten(2).transpose(1, 2)
        return {"features": self.network.forward_head(last), "patches": patches}

    def skip_unused_work(self) -> None:
        """Run a ViT's last MLP on the class token alone, if no other token is wanted.

        Also split timm's norms with an activation into torch's layers, which can be fused.
        """
        network = self.network
        if type(network).__name__ == "VisionTransformer" and not self.wants_patches:
            last, pool = network.blocks[-1], network.attn_pool or network.global_pool
            if pool == "token" and type(last).__name__ == "Block":
                last.mlp = on_first_token(last.mlp)
        for name, layer in list(self.named_modules()):
            if kind := _NORMS_WITH_ACTIVATION.get(type(layer).__name__):
                norm = shallow_copy(layer)
                del norm.drop, norm.act
                norm.__class__ = kind
                self.set_submodule(name, torch.nn.Sequential(norm, layer.drop, layer.act))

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


def _create(timm: Any, source: str, architecture: str, **options: Any) -> Any:
    if timm.models.model_entrypoint(architecture).__module__.rpartition(".")[2] in _INTERPOLATING:
        options["dynamic_img_size"] = True
    return timm.create_model(source, **options)


def _refuse_padding(rule: dict[str, Any]) -> None:
    """Raise if timm pads this model's images."""
    mode, fraction = rule.get("crop_mode") or "center", rule.get("crop_pct") or 1
    if mode not in _FITS or fraction > 1:
        setting = f"crop_pct is {fraction}" if mode in _FITS else f"crop_mode is {mode!r}"
        raise Unsupported(
            f"its {setting}, so timm pads its images, which pylatent does not. "
            "Give the network to pylatent.wrap_module, with a rule of your choice."
        )
