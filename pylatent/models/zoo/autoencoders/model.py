"""Loading one of diffusers' autoencoders from a repository, a folder or a file."""

import re
from pathlib import Path
from typing import Any, cast

import torch

from ....errors import PylatentError, import_extra
from ....images.fit import parse_size
from ....io.locations import locate
from ....io.remote import AnyPath, as_path
from ...base import LIBRARIES, Autoencoder, InputSpec, Latents, State
from ...checkpoints.read import Checkpoint, Name
from ...inference.copies import in_eval_mode
from ..hub_files import SAFETENSORS, Folder, Place
from ..hubs import CONFIG, HubModel, Unsupported, without_source
from .adapters import ADAPTERS, Config, Network
from .single_file import WITH_CONFIG, SingleFile

LIBRARIES["diffusers"] = True

_STEM = "diffusion_pytorch_model"
_SUBFOLDERS = ("vae", "vqvae", "movq")  # where pipelines keep their autoencoder
_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")
_DEFAULT_SIZE = 512  # for the classes whose config has no `sample_size`
# As files from before diffusers 0.17 name the layers of attention.
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_NAME = re.compile(rf"(?<=attentions\.\d\.)({'|'.join(_OLD_NAMES)})(?=\.)")


class DiffusersVAE(HubModel, Autoencoder):
    """An autoencoder of one of the classes in ADAPTERS: by itself, or as part of a pipeline.

    With `weights`, only the config comes from `name`.
    """

    architecture = "diffusers"
    weights_name = _STEM + SAFETENSORS
    records_crops = True  # which SDXL is conditioned on
    decoder_names = ("network.decoder",)
    cpu_batch_pixels, gpu_batch_pixels = 256 * 256, 32 * 256 * 256
    least_tolerance = 1e-3  # on some photos, SDXL's VAE in plain float32 is 1e-4 from float64

    def __init__(self, name: str, weights: Name | None = None) -> None:
        super().__init__()
        diffusers = import_extra("diffusers", "diffusers")
        remedy = "Name an autoencoder's repository, folder or file."
        if weights is not None:
            remedy = f"Check that {weights} holds the weights of that model's autoencoder."
        with self.loading(name, remedy):
            saved, state = self._read(name, weights)
            kind = _class_name(saved)
            self._adapter = ADAPTERS[kind]
            arguments = {k: v for k, v in saved.items() if k not in self._adapter.derived_keys}
            self.network = _build(getattr(diffusers, kind), arguments, state)
            self._adapter.prepare(self.network)
            config = self.network.config
            size = parse_size(config.get("sample_size") or _DEFAULT_SIZE)
        # Not the default of True, which the configs from before this key would get.
        self.force_upcast = bool(saved.get("force_upcast"))
        channels, latent_channels = self._adapter.channels(config)
        height, width = (side + -side % self._adapter.stride(config) for side in size)
        mean, std = self._adapter.pixel_scaling(config)
        self.input = InputSpec(height, width, channels, mean, std, fit="resize-crop")
        self.latent_shape = latent_channels, "H", "W"
        if self._adapter.normalisation(self.network)["latent_scale"] is None:
            remedy = f"put a scaling_factor in its {CONFIG}"
            if "scaling_factor" in saved:  # as None, from a file with no config
                remedy = f"{WITH_CONFIG}, or give the file a folder of its own with its {CONFIG}"
            self.notes += (
                f"diffusers:{name}: does not say how its latents are scaled, so they can only be "
                f"read unscaled. To record the scale, {remedy}.",
            )

    def _read(self, name: str, weights: Name | None) -> tuple[Config, State]:
        """Return the config, and the weights under diffusers' names."""
        path = as_path(locate(without_source(name)))
        is_torch_file = path.suffix.lower() in _TORCH_SUFFIXES and not path.is_dir()
        if is_torch_file and not path.exists():
            raise Unsupported("there is no such file. Check its path.")
        place = Folder(path.parent, path.name) if is_torch_file else self.locate(name)
        if place.only:
            if weights is not None:
                raise Unsupported("is a file of weights itself. Leave `weights` out.")
            return self._read_single_file(name, place)
        found = self.fetch_config(place, *_SUBFOLDERS)
        config = found.read_json()
        _class_name(config)  # before any weights are downloaded
        if weights is None:
            self.fetch_weights(place, found.name.removesuffix(CONFIG))
            return config, self.read_weights()
        if not (file := as_path(locate(weights))).is_file():
            raise Unsupported(f"{file} is not a file. Give `weights` the checkpoint itself.")
        self.file, self.checkpoint = cast(Path, file.resolve()), Checkpoint(file.resolve())
        return config, _open(file).state

    def _read_single_file(self, name: str, place: Place) -> tuple[Config, State]:
        file = _open(self.fetch_file(place))
        if config := _config_beside(place):
            self.notes += (f"diffusers:{name}: its latents are scaled by the {CONFIG} beside it.",)
            return config, file.state
        config, family = file.infer_config()
        if family:
            self.notes += (f"diffusers:{name}: its latents are scaled as those of {family}.",)
        return config, file.state

    def forward(self, x: torch.Tensor) -> Latents:
        """Return `mu`, and `logvar` if there is a posterior, unscaled."""
        return self._adapter.encode(self.network, x)

    def skip_unused_work(self) -> None:
        """Drop the downsamplers' checks of shapes, which cannot be traced."""
        for name, layer in list(self.named_modules()):
            is_plain = type(layer).__name__ == "Downsample2D" and layer.norm is None
            if is_plain and layer.use_conv:
                padding = torch.nn.ZeroPad2d((0, 1, 0, 1) if layer.padding == 0 else 0)
                self.set_submodule(name, torch.nn.Sequential(padding, layer.conv))

    def opaque_layers(self) -> list[torch.nn.Module]:
        """Return the attention layers."""
        return [layer for layer in self.modules() if type(layer).__name__ == "Attention"]

    def field_names(self) -> list[str]:
        """Find them from a small image, since one of its own size takes many seconds."""
        side = 2 * self._adapter.stride(self.network.config)
        return list(in_eval_mode(self).run_on_blanks(InputSpec(side, side, self.input.channels)))

    def images_from(self, z: torch.Tensor) -> torch.Tensor:
        """Decode, and map the range of the network's input to [0, 1]."""
        mean, std = self._adapter.pixel_scaling(self.network.config)
        return torch.clamp(self._adapter.decode(self.network, z) * std + mean, 0, 1)

    def size_problem(self, spec: InputSpec) -> str | None:
        """Refuse sides that the network cannot halve often enough."""
        step = self._adapter.stride(self.network.config)
        uneven = spec.height % step or spec.width % step
        return f"each side must be a multiple of {step}" if uneven else None

    def recipe(self) -> dict[str, Any]:
        """Add how a diffusion model normalises the latents."""
        normalisation = self._adapter.normalisation(self.network)
        return super().recipe() | normalisation | self._adapter.identity(self.network.config)


def _class_name(config: Config) -> str:
    """Return the config's class, or raise if it has no adapter or diffusers is too old."""
    if (name := str(config.get("_class_name", "AutoencoderKL"))) not in ADAPTERS:
        raise Unsupported(
            f"it is a {name}. Name one of {', '.join(ADAPTERS)}, or use `wrap_module`."
        )
    if not hasattr(diffusers := import_extra("diffusers", "diffusers"), name):
        raise Unsupported(f"diffusers {diffusers.__version__} has no {name}. Upgrade it.")
    return name


def _open(file: AnyPath) -> SingleFile:
    try:
        return SingleFile(file)
    except PylatentError as error:  # which names the file and the remedy
        raise Unsupported(*error.args) from None


def _config_beside(place: Place) -> Config | None:
    """Return the autoencoder's config beside a file, unless it may be another file's."""
    name = str(place.only).rpartition("/")[2]
    if isinstance(place, Folder) and not name.startswith(_STEM):
        files = (x for x in place.path.iterdir() if not x.name.startswith((".", _STEM)))
        if len({x.stem for x in files if x.suffix.lower() in (SAFETENSORS, *_TORCH_SUFFIXES)}) > 1:
            return None
    found = place.find([str(place.only).removesuffix(name) + CONFIG])
    config = found.read_json() if found else {}
    return config if str(config.get("_class_name")) in ADAPTERS else None


def _build(kind: Any, config: Config, state: State) -> Network:
    """Build a float32 network around copies of the weights, which may be mapped from a file."""
    with torch.device("meta"):
        network = kind.from_config(config)
    wanted = network.state_dict()
    state = {_OLD_NAME.sub(lambda old: _OLD_NAMES[old[0]], key): x for key, x in state.items()}
    shared = wanted.keys() & state.keys()
    faults = {
        "missing": wanted.keys() - shared,
        "unexpected": state.keys() - shared,
        "mismatched": {key for key in shared if state[key].shape != wanted[key].shape},
        # Such weights need scales that are kept elsewhere.
        "quantised": {key for key in shared if state[key].itemsize == 1},
    }
    for fault, keys in faults.items():
        if keys:
            raise ValueError(f"{fault} keys: {', '.join(sorted(keys))}")
    copies = {key: torch.empty_like(x, device="cpu").copy_(state[key]) for key, x in wanted.items()}
    network.load_state_dict(copies, assign=True)
    return network
