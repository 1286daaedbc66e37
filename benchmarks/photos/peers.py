"""Each peer's fastest code from JPEG bytes to a batch, on the calling thread.

All crop before they resize, so that they compute no pixel that is thrown away.
"""

import io
import random
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image

from pylatent.images.fit import Frames

from ..harness.contest import (
    ALIASED,
    DALI,
    DCT_SCALED,
    OPENCV,
    PHOTO_PEERS,
    PILLOW,
    SIMPLEJPEG,
    SPDL,
    TORCHVISION_IO,
    contender_of,
    not_installed,
)
from . import dali
from .jobs import MEAN, STD, Job

_GAIN = 1 / (255 * torch.tensor(STD).view(3, 1, 1))
_OFFSET = -255 * torch.tensor(MEAN).view(3, 1, 1) * _GAIN

Jpeg = npt.NDArray[np.uint8]
# Its result is valid until the same thread's next call.
Decoder = Callable[[Sequence[Jpeg]], Frames]


def _pillow(jpeg: Jpeg, job: Job, dct_scaled: bool = False) -> Frames:
    image: Image.Image = Image.open(io.BytesIO(jpeg.data))
    if dct_scaled:
        image.draft("RGB", (job.side, job.side))
    if image.mode != "RGB":
        image = image.convert("RGB")
    box = job.box(*image.size)
    # With the gap, a large photo is first shrunk by averaging blocks, which is faster.
    return np.asarray(image.resize((job.side,) * 2, Image.Resampling.BILINEAR, box, reducing_gap=2))


def _torchvision(jpeg: Jpeg, job: Job) -> Frames:
    from torchvision.io import decode_jpeg
    from torchvision.transforms.v2.functional import resize

    pixels = decode_jpeg(torch.from_numpy(jpeg), "RGB").permute(1, 2, 0).numpy()
    # The vectorised resize wants dense channels_last bytes, and NumPy copies rows faster.
    crop = torch.from_numpy(np.ascontiguousarray(job.crop(pixels))).permute(2, 0, 1)
    return np.asarray(resize(crop, [job.side] * 2, antialias=True).permute(1, 2, 0).numpy())


def _imdecode(jpeg: Jpeg) -> Frames:
    import cv2

    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))


def simple_decode(jpeg: Jpeg | bytes, layout: str = "RGB") -> Frames:
    """Decode a whole photo with simplejpeg. Unlike OpenCV, it can reuse memory."""
    import simplejpeg

    height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
    out = _reused_buffer(threading.get_ident(), (1 << (4 * height * width).bit_length(),), "u1")
    return np.asarray(simplejpeg.decode_jpeg(jpeg, layout, buffer=out))


def _opencv(decode: Callable[[Jpeg], Frames], method: str, jpeg: Jpeg, job: Job) -> Frames:
    import cv2

    image = job.crop(decode(jpeg))
    if method == "halves":  # INTER_AREA is vectorised only for a factor of two
        while min(image.shape[:2]) >= 4 * job.side:
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        image = cv2.resize(image, (2 * job.side,) * 2, interpolation=cv2.INTER_LINEAR)
    kind = cv2.INTER_LINEAR if method == "linear" else cv2.INTER_AREA
    return np.asarray(cv2.resize(image, (job.side,) * 2, interpolation=kind))


def _spdl(jpeg: Jpeg, job: Job) -> Frames:
    import spdl.io

    # Naming the format saves FFmpeg's search for it.
    config = spdl.io.demux_config(format="image2", buffer_size=len(jpeg))
    packets = spdl.io.demux_image(jpeg.data, demux_config=config)
    left, top, right, bottom = job.whole_box(packets.codec.width, packets.codec.height)
    filters = (
        f"crop={right - left}:{bottom - top}:{left}:{top}:exact=1,"
        f"scale={job.side}:{job.side}:flags=bilinear,format=rgb24"
    )
    frames = spdl.io.decode_packets(packets, filter_desc=filters)
    return np.asarray(spdl.io.to_numpy(spdl.io.convert_frames(frames)))


@cache
def _reused_buffer(thread: int, shape: tuple[int, ...], dtype: str) -> Frames:
    """Return that thread's buffer, since new memory would cost a peer page faults."""
    return np.empty(shape, dtype)


def _batch(decode: Callable[[Jpeg, Job], Frames], job: Job, jpegs: Sequence[Jpeg]) -> Frames:
    shape = (3, job.side, job.side) if job.augments else (job.side, job.side, 3)
    dtype = "f4" if job.augments else "u1"
    out = _reused_buffer(threading.get_ident(), (len(jpegs), *shape), dtype)
    for jpeg, row in zip(jpegs, out, strict=True):
        image = decode(jpeg, job)
        if job.augments:  # now, while the image is in the cache
            row[:] = image.transpose(2, 0, 1)[..., :: random.choice((1, -1))]
            torch.from_numpy(row).mul_(_GAIN).add_(_OFFSET)
        else:
            row[:] = image
    return out


def absent_peers() -> dict[str, str]:
    """Return the peers that cannot run, and why."""
    absent = not_installed(PHOTO_PEERS)
    if SPDL not in absent:
        import spdl.io

        try:
            spdl.io.demux_config()
        except RuntimeError:
            absent[SPDL] = "FFmpeg's libraries are not installed"
    return absent


def decoders(job: Job, batch_size: int, dct_scaled: bool) -> dict[str, Decoder]:
    """Return the ways of the installed peers, and of the shortcuts that are shown beside them."""
    absent = absent_peers()
    singles: dict[str, Callable[[Jpeg, Job], Frames]] = {
        f"{TORCHVISION_IO}: threads": _torchvision,
        f"{PILLOW}: threads": _pillow,
        f"{SPDL}: threads": _spdl,
    }
    if OPENCV not in absent:
        import cv2

        cv2.setNumThreads(1)  # each core already has a batch of its own
        fastest = _imdecode if not_installed([SIMPLEJPEG]) else simple_decode
        singles[f"{OPENCV}: INTER_AREA"] = partial(_opencv, _imdecode, "area")
        singles[f"{OPENCV}: INTER_AREA by halves"] = partial(_opencv, fastest, "halves")
        singles[ALIASED] = partial(_opencv, fastest, "linear")
    if dct_scaled:
        singles[DCT_SCALED] = partial(_pillow, dct_scaled=True)
    ways: dict[str, Decoder] = {
        f"{DALI}: one pipeline per core": dali.decoder(job, batch_size),
        **{name: partial(_batch, decode, job) for name, decode in singles.items()},
    }
    return {name: way for name, way in ways.items() if contender_of(name) not in absent}


def read(file: Path, size: int = -1, offset: int = 0) -> Jpeg:
    return np.fromfile(file, np.uint8, size, offset=offset)
