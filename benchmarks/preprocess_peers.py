"""The kernel's job in other libraries: cutout and normalisation, uint8 NHWC to float32 NCHW."""

from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from .harness.contest import COMPILED, CV_CUDA, DALI, EAGER, KORNIA, OPENCV, TORCHVISION

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
OFFSET = torch.tensor(MEAN).view(3, 1, 1) * 255
GAIN = 1 / (torch.tensor(STD).view(3, 1, 1) * 255)

Contenders = dict[str, Callable[[], torch.Tensor]]


def peer_ways(peers: Iterable[str], images: torch.Tensor, boxes: torch.Tensor) -> Contenders:
    return {
        f"{peer}: {way}": call
        for peer in peers
        for way, call in _PEERS[peer](images, boxes).items()
    }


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
    return planes.float().masked_fill_(covered, 0).sub_(offset).mul_(gain).contiguous()


def _eager(images: torch.Tensor, boxes: torch.Tensor, function: Any = expression) -> Contenders:
    call = partial(function, images, boxes, OFFSET.to(images.device), GAIN.to(images.device))
    return {"permute last": partial(call, False), "permute first": partial(call, True)}


def _compiled(images: torch.Tensor, boxes: torch.Tensor) -> Contenders:
    torch.compiler.reset()
    return _eager(images, boxes, torch.compile(expression, fullgraph=True, dynamic=False))


def _torchvision(images: torch.Tensor, boxes: torch.Tensor) -> Contenders:
    """Use torchvision, erasing an image at a time: its batched erasing gives all one box."""
    from torchvision.transforms.v2 import functional

    listed, black = boxes.tolist(), images.new_zeros(())

    def call() -> Any:
        planes = images.permute(0, 3, 1, 2).contiguous()
        for image, (top, left, bottom, right) in zip(planes, listed, strict=True):
            functional.erase(image, top, left, bottom - top, right - left, black, inplace=True)
        scaled = functional.to_dtype(planes, torch.float32, scale=True)
        return functional.normalize(scaled, MEAN, STD, inplace=True)

    return {"in place": call}


def _kornia(images: torch.Tensor, boxes: torch.Tensor) -> Contenders:
    import kornia

    top, left, bottom, right = boxes.T.float()
    drawn = {"xs": left, "ys": top, "widths": right - left, "heights": bottom - top}
    drawn["values"] = torch.zeros_like(top)
    erasing = kornia.augmentation.RandomErasing()
    offset, spread = (x.flatten().to(images.device) for x in (OFFSET, 1 / GAIN))

    def call() -> Any:
        planes = images.permute(0, 3, 1, 2).contiguous().float()
        return kornia.enhance.normalize(erasing.apply_transform(planes, drawn, {}), offset, spread)

    return {"batched": call}


def _opencv(images: torch.Tensor, boxes: torch.Tensor) -> Contenders:
    """Use OpenCV on one plane of the whole batch at a time, far faster than blobFromImages."""
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    (count, height, width, channels), listed = images.shape, boxes.tolist()
    gains, shifts = GAIN.flatten().tolist(), (-OFFSET * GAIN).flatten().tolist()
    tables = ((torch.arange(256) - OFFSET) * GAIN).numpy()

    def call(look_up: bool) -> torch.Tensor:
        cut = images.numpy().copy()
        for image, (top, left, bottom, right) in zip(cut, listed, strict=True):
            image[top:bottom, left:right] = 0
        out = np.empty((count, channels, height * width), np.float32)
        for n, plane in enumerate(cv2.split(cut.reshape(count, -1, channels))):
            if look_up:
                cv2.LUT(plane, tables[n], out[:, n])
            else:
                cv2.addWeighted(plane, gains[n], plane, 0, shifts[n], out[:, n], cv2.CV_32F)
        return torch.from_numpy(out.reshape(count, channels, height, width))

    return {"arithmetic": partial(call, False), "look-up table": partial(call, True)}


def _dali(images: torch.Tensor, boxes: torch.Tensor) -> Contenders:
    from nvidia.dali import Pipeline, fn

    corners = boxes.float().cpu().numpy()
    anchors, sizes = corners[:, :2].copy(), corners[:, 2:] - corners[:, :2]
    pipeline = Pipeline(len(images), 4, images.device.index, exec_dynamic=True)
    with pipeline:
        source = fn.external_source(lambda: images, device="gpu", layout="HWC", no_copy=True)
        anchor, shape = fn.external_source(lambda: (anchors, sizes), num_outputs=2)
        cut = fn.erase(source, anchor=anchor, shape=shape, axis_names="HW")
        mean, std = (x.flatten().tolist() for x in (OFFSET, 1 / GAIN))
        pipeline.set_outputs(fn.crop_mirror_normalize(cut, mean=mean, std=std))
    pipeline.build()
    return {"pipeline": lambda: from_dlpack(pipeline.run()[0].as_tensor())}


def _cv_cuda(images: torch.Tensor, boxes: torch.Tensor) -> Contenders:
    import cvcuda

    def packed(kind: Any, *columns: torch.Tensor) -> Any:
        """Make a tensor of a packed type, which torch lacks and so fills through a view."""
        values = torch.stack(columns, 1)
        tensor = cvcuda.Tensor((len(values),), kind, "N")
        plain = {"shape": tuple(values.shape), "typestr": "<i4", "strides": None}
        view = SimpleNamespace(
            __cuda_array_interface__=tensor.cuda().__cuda_array_interface__ | plain
        )
        torch.as_tensor(view, device=images.device).copy_(values)
        return tensor

    top, left, bottom, right = boxes.T
    areas = (
        packed(cvcuda.Type._2S32, left, top),
        packed(cvcuda.Type._3S32, right - left, bottom - top, torch.full_like(top, 0b111)),
        cvcuda.as_tensor(torch.zeros(4 * len(images), device=images.device), "N"),
        packed(cvcuda.Type.S32, torch.arange(len(images))),
    )
    source, base, scale = (
        cvcuda.as_tensor(x.to(images.device), "NHWC")
        for x in (images, OFFSET.view(1, 1, 1, 3), GAIN.view(1, 1, 1, 3))
    )

    def call() -> torch.Tensor:
        x = cvcuda.normalize(
            cvcuda.convertto(cvcuda.erase(source, *areas), np.float32), base, scale
        )
        return torch.as_tensor(cvcuda.reformat(x, "NCHW").cuda(), device=images.device)

    return {"operators": call}


_PEERS: dict[str, Callable[[torch.Tensor, torch.Tensor], Contenders]] = {
    EAGER: _eager,
    COMPILED: _compiled,
    TORCHVISION: _torchvision,
    KORNIA: _kornia,
    OPENCV: _opencv,
    DALI: _dali,
    CV_CUDA: _cv_cuda,
}
