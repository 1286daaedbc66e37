"""From the config of a transformers image processor to the same rule as an `InputSpec`."""

import math
import re
from fractions import Fraction
from typing import Any

from ..base import InputSpec
from .hub_files import Place
from .hubs import Unsupported

_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers

# What each processor takes for a setting that its config leaves out.
_COMMON: dict[str, Any] = {
    "do_resize": True, "size": 224, "default_to_square": False, "resample": 3, "crop_size": 224,
    "do_rescale": True, "rescale_factor": 1 / 255,
    "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
}  # fmt: skip
_OPENAI = {
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Bit": _OPENAI,
    "CLIP": _OPENAI,
    "ConvNext": {"size": 384, "crop_pct": 0.875},
    "DeiT": {"size": 256, "default_to_square": True, "do_center_crop": True},
    "Siglip": {"size": [224, 224]},
    "ViT": {"default_to_square": True, "resample": 2},
}
_CONVNEXT_SQUASHES_FROM = 384


def find_processor(place: Place, inside: str) -> dict[str, Any]:
    """Return the image processor's config. A whole processor's file has the first say."""
    found = place.find([inside + _PROCESSOR, inside + _IMAGE_PROCESSOR])
    if found and found.file.name == _PROCESSOR:
        if nested := found.read_json().get("image_processor"):
            return dict(nested)
        found = place.find([inside + _IMAGE_PROCESSOR])
    if not found:
        raise Unsupported(
            f"it has no {_IMAGE_PROCESSOR}, which says how its images are prepared. "
            "Save its image processor there, with save_pretrained."
        )
    return found.read_json()


def input_spec(saved: dict[str, Any], usual_processor: str, channels: int) -> InputSpec:
    """Return the rule that gives the Pillow processor's pixels, or raise if there is none."""
    name = saved.get("image_processor_type") or saved.get("feature_extractor_type")
    kind = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name or usual_processor)
    if kind not in _DEFAULTS:
        raise _unmatched(f"is a {name}")
    config = _COMMON | _DEFAULTS[kind] | {k: v for k, v in saved.items() if v is not None}
    for key, wanted in ("do_resize", True), ("do_pad", False), ("use_square_size", False):
        if bool(config.get(key)) != wanted:
            raise _unmatched(f"has {key}={config[key]}")
    if config["resample"] not in range(len(_FILTERS)):
        raise _unmatched(f"has resample={config['resample']!r}")
    (height, width), fit, fraction = _geometry(kind, config)
    # Its (pixel * factor - mean) / std is our (pixel / 255 - mean / white) / (std / white).
    white = 255 * (config["rescale_factor"] if config["do_rescale"] else 1)
    stated = (config["image_mean"], config["image_std"]) if config["do_normalize"] else (0, 1)
    mean, std = (tuple(y / white for y in x) if isinstance(x, list) else x / white for x in stated)
    return InputSpec(
        height, width, channels, mean, std, _FILTERS[config["resample"]], fit, fraction
    )


def _geometry(kind: str, config: dict[str, Any]) -> tuple[tuple[int, int], str, float]:
    """Return the size, the fit and the crop fraction."""
    size = _sides(config, "size", config["default_to_square"])
    crop = _sides(config, "crop_size", True) if config.get("do_center_crop") else None
    if kind == "ConvNext":
        if isinstance(size, int) and crop in (None, (size, size)) and config["crop_pct"] <= 1:
            if size >= _CONVNEXT_SQUASHES_FROM:
                return (size, size), "squash", 1.0
            return (size, size), "resize-crop-floor", config["crop_pct"]
    elif isinstance(size, int):
        if isinstance(crop, tuple) and crop[0] == crop[1] <= size:
            return crop, "resize-crop-floor", _fraction(crop[0], size)
    elif isinstance(crop := crop or size, tuple) and crop[0] <= size[0]:
        fraction = _fraction(crop[0], size[0])
        # "squash" rounds half a pixel of the crop's offset to even, where transformers floors it.
        if all(
            int(kept / fraction) == side and round((side - kept) / 2) == (side - kept) // 2
            for kept, side in zip(crop, size, strict=True)
        ):
            return crop, "squash", fraction
    keys = ["size", *["crop_size"] * bool(crop), *["crop_pct"] * (kind == "ConvNext")]
    stated = " and ".join(f"{key}={config[key]}" for key in keys)
    raise _unmatched(f"has {stated}{'' if crop or kind == 'ConvNext' else ' and no centre crop'}")


def _sides(config: dict[str, Any], key: str, is_square: bool) -> int | tuple[int, int]:
    """Return a height and a width, or the length of the short side."""
    size = config[key]
    if isinstance(size, dict):
        size = {name: side for name, side in size.items() if side is not None}
    match size:
        case int(side):
            return (side, side) if is_square else side
        case {"shortest_edge": int(side), **rest} if not rest:
            return side
        case [int(height), int(width)] | {"height": int(height), "width": int(width)}:
            return height, width
    raise _unmatched(f"has {key}={size}")


def _fraction(kept: int, side: int) -> float:
    """Round down, since the rule truncates kept / fraction, and must get `side` back."""
    fraction = kept / side
    return math.nextafter(fraction, 0) if Fraction(fraction) > Fraction(kept, side) else fraction


def _unmatched(setting: str) -> Unsupported:
    return Unsupported(
        f"its image processor {setting}, which pylatent cannot match. "
        "Give the network to pylatent.wrap_module, with a rule of your choice."
    )
