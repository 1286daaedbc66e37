"""How robomimic, LIBERO and Minari lay episodes out in an HDF5 file."""

import math
import re
from typing import Any

import numpy as np

from ....common.rows import Array, natural_order
from ....errors import import_extra

# An array with more values in each frame is an image of some kind, such as a depth map.
_MOST_SIDE_VALUES = 1024
_SMALLEST_SIDE = 8
_DEMO, _EPISODE = re.compile(r"demo_\d+"), re.compile(r"episode_\d+")


def member(group: Any, path: str) -> Any:
    """Return a group or an array, or None. A link to another file is an error."""
    h5py = import_extra("h5py", "hdf5")
    for name in path.split("/"):
        link = group.get(name, getlink=True) if isinstance(group, h5py.Group) else None
        if link is None:
            return None
        if not isinstance(link, h5py.HardLink):
            raise ValueError(f"{path} is a link, which is not followed")
        group = group[name]
    return group


def find_episodes(file: Any) -> tuple[str, list[str]]:
    """Return a file's layout and its episodes' groups, in order. Other files have no groups."""
    if hasattr(data := member(file, "data"), "keys"):
        names = sorted(filter(_DEMO.fullmatch, data), key=natural_order)
        layout = "libero" if "problem_info" in data.attrs else "robomimic"
        return layout, [f"data/{name}" for name in names]
    names = sorted(filter(_EPISODE.fullmatch, file), key=natural_order)
    is_minari = names and member(file, f"{names[0]}/terminations") is not None
    return "minari", names if is_minari else []


def find_splits(file: Any) -> dict[str, list[str]]:
    """Return the groups that each of robomimic's masks lists."""
    masks = member(file, "mask") or ()
    return {x: [f"data/{demo}" for demo in values_of(member(masks, x)).tolist()] for x in masks}


def arrays_of(episode: Any) -> dict[str, Any]:
    """Return all the arrays in a group, by their paths. Links are not followed."""
    arrays: dict[str, Any] = {}
    episode.visititems(lambda name, x: arrays.update({name: x} if hasattr(x, "dtype") else {}))
    return arrays


def cameras_of(episode: Any) -> dict[str, str]:
    """Return the paths of the observations that are images, by their cameras' names."""
    cameras = {}
    for path, array in sorted(arrays_of(episode).items()):
        group, _, rest = path.partition("/")
        if group in ("obs", "observations") and (is_jpeg(array) or _is_image(array)):
            cameras[rest.replace("/", ".") or group] = path
    return cameras


def _is_image(array: Any) -> bool:
    sides = [side for side in array.shape[1:] if side >= _SMALLEST_SIDE]
    return bool(array.dtype == np.uint8 and array.ndim in (3, 4) and len(sides) >= 2)


def is_jpeg(array: Any) -> bool:
    """Tell whether each row is a JPEG file. Those of equal length make a plain table of bytes."""
    is_ragged = array.ndim == 1 and (array.dtype.metadata or {}).get("vlen") == np.uint8
    if not ((is_ragged or (array.ndim == 2 and array.dtype == np.uint8)) and array.size):
        return False
    check_is_here(array)
    return bytes(array[0][:3] if is_ragged else array[0, :3]) == b"\xff\xd8\xff"


def is_side_array(array: Any) -> bool:
    """Tell whether an array is small numbers or text, which are stored beside the latents."""
    is_text = import_extra("h5py", "hdf5").check_string_dtype(array.dtype)
    if array.shape is None or not (is_text or array.dtype.kind in "biuf") or is_jpeg(array):
        return False
    return math.prod(array.shape[1:]) <= _MOST_SIDE_VALUES and not _is_image(array)


def check_is_here(array: Any) -> None:
    """Raise if reading an array would open other files."""
    if array.is_virtual or array.external:
        raise ValueError(f"the data of {array.name} is in other files, which are not read")


def values_of(array: Any) -> Array:
    """Read an array of numbers or text."""
    check_is_here(array)
    if import_extra("h5py", "hdf5").check_string_dtype(array.dtype):
        return np.array(array.asstr("utf-8")[()], str)
    return np.asarray(array[()])
