"""hardmaru's vae.json: 22 unnamed TensorFlow arrays, as integers in units of 1/10,000."""

import json
from pathlib import Path

import numpy as np
import torch

_LAYERS = (
    *("encoder.0", "encoder.2", "encoder.4", "encoder.6"),
    *("mu", "logvar", "h"),
    *("decoder.0", "decoder.2", "decoder.4", "decoder.6"),
)
_KEYS = [f"{layer}.{part}" for layer in _LAYERS for part in ("weight", "bias")]


def read_vae_json(path: Path) -> dict[str, torch.Tensor]:
    """The state of a WorldModelsVAE."""
    arrays = json.loads(path.read_bytes())
    if not isinstance(arrays, list) or len(arrays) != len(_KEYS):
        raise ValueError(f"it is JSON, but not the list of {len(_KEYS)} arrays of a vae.json")
    state = {}
    for key, nested in zip(_KEYS, arrays, strict=True):
        integers = np.array(nested, np.float64)
        if (integers != integers.round()).any():
            raise ValueError(f"{key} holds fractions, where a vae.json holds integers")
        tensor = torch.from_numpy((integers / 10_000).astype(np.float32))
        if key in ("mu.weight", "logvar.weight"):  # TensorFlow flattens H, W, C; torch C, H, W
            tensor = tensor.unflatten(0, (2, 2, -1)).permute(2, 0, 1, 3).flatten(0, 2)
        state[key] = tensor.permute(3, 2, 0, 1) if tensor.ndim == 4 else tensor.t()
    return state
