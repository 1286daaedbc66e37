"""Random boxes, shifts and flips, as a pure function of (seed, epoch, sample id)."""

import multiprocessing
from collections.abc import Iterable
from operator import index
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from .. import _cpu
from ..common.ranks import training_rank
from ..common.tensors import as_tensor, is_traced
from .checks import MAX_EXTENT

Ids = Iterable[int] | Iterable[str]
Draws = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # boxes, shifts, flips


class Augmentation(NamedTuple):
    """The settings of the random cutout and crop. Sizes are in pixels."""

    cutout: int
    cutout_prob: float
    cutout_inside: bool
    crop_padding: int

    def check(self) -> None:
        """Raise for a size or a probability that is out of range."""
        for name, size in ("cutout size", self.cutout), ("crop_padding", self.crop_padding):
            is_whole = isinstance(size, int | np.integer) and not isinstance(size, bool)
            if not (is_whole and 0 <= size <= MAX_EXTENT):
                raise ValueError(f"{name} must be a whole number of pixels from 0 on, got {size!r}")
        if not 0 <= self.cutout_prob <= 1:
            raise ValueError(f"cutout probability must be in [0, 1], got {self.cutout_prob!r}")


def cutout_boxes(
    ids: Ids,
    height: int,
    width: int,
    epoch: int,
    size: int = 16,
    prob: float = 1.0,
    inside: bool = False,
    seed: int = 0,
) -> torch.Tensor:
    """Draw a square per id, as int64 (N, 4) top, left, bottom, right, clipped to the image.

    A box depends only on its id (an integer or a string), `epoch` and `seed`. Its centre is uniform
    over the image, or with `inside` over the places where it fits whole. With probability
    1 - `prob` it is empty.
    """
    if epoch is None:
        raise TypeError("cutout_boxes: epoch must be an integer, got None")
    return draw(id_numbers(ids), height, width, epoch, seed, Augmentation(size, prob, inside, 0))[0]


def id_numbers(ids: Any) -> torch.Tensor:
    """Convert ids to an integer tensor. Strings are hashed, the same way in every process."""
    if isinstance(ids, torch.Tensor) or (
        isinstance(ids, np.ndarray) and torch.compiler.is_compiling()
    ):
        return as_tensor(ids)
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":
        return torch.from_numpy(ids.astype(np.int64))
    if isinstance(ids, (np.ndarray, np.generic)):
        ids = ids.tolist()
    if isinstance(ids, (str, int, PurePath)):
        ids = [ids]
    return torch.as_tensor(
        [_hash(str(key)) if isinstance(key, (str, PurePath)) else as_int64(key) for key in ids]
    )


def as_int64(number: Any) -> Any:
    """Wrap a Python integer to the int64 with the same low bits."""
    return (number + 2**63) % 2**64 - 2**63 if isinstance(number, int) else number


def draw(
    ids: torch.Tensor,
    height: int,
    width: int,
    epoch: int | None,
    seed: int,
    augmentation: Augmentation,
) -> Draws:
    """Draw a box, shift and flip per id. With no epoch, they differ between ranks and workers."""
    if not is_traced():
        return _draw(ids, height, width, epoch, seed, *augmentation)
    # As a tensor, made by an addition: any other way compiles anew for each epoch.
    epochs = None if epoch is None else torch.zeros((), dtype=torch.int64, device="cpu") + epoch
    seed = as_int64(seed)
    drawn: Draws = torch.ops.pylatent.draw(ids, height, width, epochs, seed, *augmentation)
    return drawn


def _draw(
    ids: torch.Tensor,
    height: int,
    width: int,
    epoch: torch.Tensor | int | None,
    seed: int,
    cutout: int,
    prob: float,
    inside: bool,
    crop_padding: int,
) -> Draws:
    Augmentation(cutout, prob, inside, crop_padding).check()
    if ids.ndim > 1 or (ids.numel() and (ids.is_floating_point() or ids.is_complex())):
        raise TypeError(
            f"ids must be a flat list of integers or strings, got {ids.dtype} {tuple(ids.shape)}"
        )
    height, width = index(height), index(width)
    if not (0 < height <= MAX_EXTENT and 0 < width <= MAX_EXTENT):
        raise ValueError(f"height and width must be from 1 to 2**30, got {height} and {width}")
    if inside and cutout > min(height, width):
        raise ValueError(f"a cutout of {cutout} does not fit inside a {height}x{width} image")
    if epoch is None:
        epoch = _hash(_process_name())

    ids = ids.to("cpu", torch.int64).contiguous()
    if ids.numel() and not ids.data_ptr():
        raise ValueError("ids must be a tensor that has storage")
    boxes, shifts, flips = _empty_draws(ids)
    _cpu.draw(
        ids.data_ptr(), ids.numel(), index(seed) % 2**64, index(epoch) % 2**64, height, width,
        cutout, prob, inside, crop_padding, boxes.data_ptr(), shifts.data_ptr(), flips.data_ptr(),
    )  # fmt: skip
    return boxes, shifts, flips


def _empty_draws(ids: torch.Tensor, *_settings: Any) -> Draws:
    count = ids.numel()
    return (
        torch.empty((count, 4), dtype=torch.int64, device="cpu"),
        torch.empty((count, 2), dtype=torch.int64, device="cpu"),
        torch.empty(count, dtype=torch.bool, device="cpu"),
    )


torch.library.custom_op(
    "pylatent::draw",
    _draw,
    mutates_args=(),
    schema="(Tensor ids, SymInt height, SymInt width, Tensor? epoch, SymInt seed, SymInt cutout, "
    "float prob, bool inside, SymInt crop_padding) -> (Tensor, Tensor, Tensor)",
).register_fake(_empty_draws)


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) >> 1


def _process_name() -> str:
    """Tell apart processes that may share a torch seed, the same way in every run."""
    rank, worker = training_rank().rank, torch.utils.data.get_worker_info()
    # Process names count up over a program's life, so a loader's workers go by their number.
    return f"{rank} {worker.id if worker else multiprocessing.current_process().name}"
