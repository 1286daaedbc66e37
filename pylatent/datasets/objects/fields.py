"""What an item of a map-style dataset holds: an image, a class, and values for other columns."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...common.rows import Array
from ...errors import Ambiguous
from ...images.codecs.bitmap import BadImage, Bitmap, check_size
from ...images.codecs.pillow import as_bitmap
from ...images.pixels import Pixels, Range, as_nhwc
from ...images.signatures import SUFFIXES
from ..input import Column

BYTES = bytes, bytearray, memoryview
TEXT, JSON = Column("str"), Column("json")

Fields = dict[str, Any]


def fields_of(item: object) -> Fields:
    """Return an item's values by name. Those of a tuple are named by their positions."""
    if isinstance(item, Mapping) and not _is_image_struct(item):
        pairs = [(str(name), value) for name, value in item.items()]
    else:
        values = item if isinstance(item, tuple | list) else [item]
        pairs = list(
            zip(getattr(item, "_fields", map(str, range(len(values)))), values, strict=True)
        )
    return {name: _plain(value) for name, value in pairs}


def _is_image_struct(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _plain(value: Any) -> Any:
    """Return a value without torch, and safe from a dataset that uses its memory again."""
    if _is_image_struct(value):
        return value["bytes"] if value["bytes"] is not None else value["path"]
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        return value.copy() if value.ndim else value.item()
    return bytes(value) if isinstance(value, BYTES) else value


def image_rank(value: object) -> int:
    """Return how much a value looks like an image: 0 for not at all, and 2 for surely."""
    if isinstance(value, np.ndarray):
        is_image = value.ndim == 3 and min(value.shape[0], value.shape[2]) <= 4
        return 2 if is_image else int(value.ndim == 2)
    if isinstance(value, str | os.PathLike):
        return int(os.fspath(value).lower().endswith(SUFFIXES))
    return 2 * isinstance(value, Image.Image | bytes)


def as_pixels(value: object, layout: str | None, pixel_range: Range | None) -> Bitmap:
    """Return a Pillow image or an array as pixels. Raise Ambiguous if options must say how."""
    if isinstance(value, Image.Image):
        check_size(*value.size)
        value.load()
        bitmap = as_bitmap(value)
        return bitmap._replace(colour=value.copy()) if bitmap.colour is value else bitmap
    if not isinstance(value, np.ndarray):
        raise BadImage(
            f"its image is of type {type(value).__name__}. Give a Pillow image, an array, a "
            "tensor, a path or bytes, or choose another value with `key`."
        )
    pixels = as_nhwc(value, _layout(value.shape, layout))[0]
    conversion = Pixels.of(pixels.dtype, None if pixels.dtype == bool else pixel_range)
    try:
        converted = conversion.convert(pixels)
    except Ambiguous as error:
        advice = " If it is normalised, take that step out: the model has its own."
        raise Ambiguous(str(error) + advice * (pixels.dtype.kind == "f")) from None
    alpha = None
    if pixels.shape[2] in (2, 4):
        opacity = converted[..., -1] * np.float32(255 / conversion.max_value)
        pixels, alpha = pixels[..., :-1], Image.fromarray(opacity.round().astype(np.uint8))
    colour = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if colour.dtype == bool:
        return Bitmap(Image.fromarray(colour * np.uint8(255)), alpha, bits=1)
    if colour.dtype == np.uint8 and pixel_range is None:
        return Bitmap(Image.fromarray(colour), alpha)
    return Bitmap(colour, alpha, bits=None)


def _layout(shape: Sequence[int], given: str | None) -> str:
    layouts = [given.replace("N", "")] if given else ["HW", "HWC", "CHW"]
    found = [
        axes
        for axes in layouts
        if len(axes) == len(shape) and ("C" not in axes or shape[axes.index("C")] <= 4)
    ]
    if len(found) > 1:
        raise Ambiguous(
            f"the shape {tuple(shape)} does not show which axis is which. "
            "Say so with `layout`: HWC or CHW."
        )
    if not found or 0 in shape:
        raise BadImage(
            f"the shape {tuple(shape)} is not that of one image. "
            f"Give {' or '.join(layouts)}, with at most 4 channels."
        )
    return found[0]


def column_for(values: Sequence[object]) -> Column:
    """Return the column that holds some items' values without loss."""
    present = [value for value in values if value is not None]
    if all(isinstance(value, str | os.PathLike) for value in present):
        return TEXT
    if len(present) == len(values):
        if all(isinstance(value, bool | int | float) for value in values):
            dtype = np.array(values).dtype
            return Column(dtype.name) if dtype.kind in "buif" else JSON
        arrays = [x for x in values if isinstance(x, np.ndarray) and x.dtype.kind in "buif"]
        if len(arrays) == len(values) and len({(x.dtype, x.shape) for x in arrays}) == 1:
            return Column(arrays[0].dtype.name, arrays[0].shape) if arrays[0].size else JSON
    return JSON


def as_value(name: str, value: object, column: Column) -> str | Array:
    """Return an item's value as its column holds it. Raise BadImage if that would change it."""
    if column == JSON:
        return "" if value is None else json.dumps(value, ensure_ascii=False, default=_as_json)
    if column == TEXT and (value is None or isinstance(value, str | os.PathLike)):
        return os.fspath(value or "")
    if value is None and "float" in column.dtype:
        return np.full(column.shape, math.nan, column.dtype)
    if column != TEXT and isinstance(value, bool | int | float | np.ndarray):
        given = np.asarray(value)
        if given.shape == column.shape and np.can_cast(given.dtype, column.dtype):
            return given.astype(column.dtype)
    shape = f" {column.shape}" * bool(column.shape)
    raise BadImage(
        f"its {name!r} is not {column.dtype}{shape}, as that of other items is. "
        "Give all items the same, or leave it out of them."
    )


def _as_json(value: Any) -> object:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return value.hex() if isinstance(value, BYTES) else str(value)


def has_text_form(value: object) -> bool:
    """Return whether JSON holds a value, rather than the address of an object in memory."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(has_text_form, value.values() if isinstance(value, Mapping) else value))
    is_plain = isinstance(value, bool | int | float | set | frozenset | np.generic | torch.Tensor)
    return is_plain or value is None or type(value).__str__ is not object.__str__
