"""The kernel against its peers: cutout and normalisation, uint8 NHWC to float32 NCHW.

A peer that can be written in several ways runs in each, as "peer: way", and its best one counts.
"""

from collections.abc import Callable
from functools import partial

import torch
from torchvision.transforms.v2 import functional as torchvision

import pylatent
from pylatent.kernels import memory

from .timing import Timing, race

SHAPES = ((512, 32, 32, 3), (1000, 64, 64, 3), (64, 256, 256, 3))
KEPT = 8
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
OFFSET = torch.tensor(MEAN).view(3, 1, 1) * 255
GAIN = 1 / (torch.tensor(STD).view(3, 1, 1) * 255)

Contenders = dict[str, Callable[[], torch.Tensor]]


def expression(
    images: torch.Tensor,
    boxes: torch.Tensor,
    offset: torch.Tensor,
    gain: torch.Tensor,
    bytes_first: bool,
) -> torch.Tensor:
    top, left, bottom, right = boxes.T[..., None, None, None]
    rows, columns = (torch.arange(size, device=images.device) for size in images.shape[1:3])
    rows = rows[:, None]
    covered = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
    planes = images.permute(0, 3, 1, 2)
    if bytes_first:
        planes = planes.contiguous()
    return ((torch.where(covered, 0.0, planes.float()) - offset) * gain).contiguous()


def with_torchvision(images: torch.Tensor, boxes: list[list[int]], in_place: bool) -> torch.Tensor:
    """Its batched erasing gives all images one box, so that step alone goes an image at a time."""
    planes, black = images.permute(0, 3, 1, 2).contiguous(), torch.zeros((), dtype=torch.uint8)
    for image, (top, left, bottom, right) in zip(planes, boxes, strict=True):
        torchvision.erase(image, top, left, bottom - top, right - left, black, inplace=True)
    scaled = torchvision.to_dtype(planes, torch.float32, scale=True)
    result: torch.Tensor = torchvision.normalize(scaled, MEAN, STD, inplace=in_place)
    return result


def _several_at_once(call: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
    """As in a program that keeps its results, and so leaves pylatent no memory to reuse."""
    memory.release_idle_blocks()
    return [call() for _ in range(KEPT)]


def batch(shape: tuple[int, int, int, int], rounds: int, keep: bool = False) -> dict[str, Timing]:
    count, height, width, channels = shape
    images = torch.randint(256, shape, dtype=torch.uint8)
    boxes = pylatent.cutout_boxes(range(count), height, width, epoch=0, size=height // 2)
    out = torch.empty(count, channels, height, width)
    torch.compiler.reset()
    compiled = torch.compile(expression, fullgraph=True, dynamic=False)
    ours = partial(pylatent.preprocess, images, MEAN, STD, boxes=boxes)
    contenders: Contenders = {
        "pylatent": ours,
        "pylatent, out=": partial(ours, out=out),
        "torch.compile: permute last": partial(compiled, images, boxes, OFFSET, GAIN, False),
        "torch.compile: permute first": partial(compiled, images, boxes, OFFSET, GAIN, True),
        "torchvision v2: defaults": partial(with_torchvision, images, boxes.tolist(), False),
        "torchvision v2: in place": partial(with_torchvision, images, boxes.tolist(), True),
    }
    check_agreement(contenders)
    if keep:
        del contenders["pylatent, out="]
        return race({name: partial(_several_at_once, f) for name, f in contenders.items()}, rounds)
    return race(contenders | {"out.fill_": partial(out.fill_, 1.5)}, rounds)


def one_frame(rounds: int) -> dict[str, Timing]:
    frame = torch.randint(256, (64, 64, 3), dtype=torch.uint8)
    dense = torch.contiguous_format
    contenders: Contenders = {
        "pylatent": lambda: pylatent.preprocess(frame, MEAN, STD),
        "eager torch: operators": lambda: (frame.permute(2, 0, 1).contiguous() - OFFSET) * GAIN,
        "eager torch: in place": lambda: (
            frame.permute(2, 0, 1).to(torch.float32, memory_format=dense).sub_(OFFSET).mul_(GAIN)
        ),
    }
    check_agreement(contenders)
    return race(contenders, rounds)


def check_agreement(contenders: Contenders) -> None:
    expected = next(iter(contenders.values()))()
    for call in contenders.values():
        torch.testing.assert_close(call(), expected, atol=1e-5, rtol=0, check_stride=True)
