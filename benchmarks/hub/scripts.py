"""What a careful user would write with diffusers or transformers, without pylatent.

Each loads its model, and saves an .npz for each batch. `rows` there has the photos' numbers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..harness.threads import Setting, pool

BUCKET_STEP = 16
Arrays = dict[str, Any]


def _save_batches(
    encode: Callable[[list[int]], Arrays], groups: Iterable[list[int]], setting: Setting, out: Path
) -> None:
    def store(rows: list[int]) -> None:
        with torch.inference_mode():
            np.savez(out / f"{rows[0]}.npz", rows=rows, **encode(rows))

    step = setting.batch
    batches = [rows[at : at + step] for rows in groups for at in range(0, len(rows), step)]
    list((pool(setting.workers).map if setting.workers > 1 else map)(store, batches))


def _open(file: Path) -> Image.Image:
    with Image.open(file) as image:
        return image.convert("RGB")


def _vae(name: str) -> Callable[[Sequence[Any]], Arrays]:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(name, low_cpu_mem_usage=False)
    vae.eval().to(memory_format=torch.channels_last)

    def encode(images: Sequence[Any]) -> Arrays:
        x = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
        posterior = vae.encode(x).latent_dist
        return {"mu": posterior.mean.numpy(), "logvar": posterior.logvar.numpy()}

    return encode


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def buckets(name: str, size: int, files: list[Path], setting: Setting, out: Path) -> None:
    """Encode each photo in its aspect-ratio bucket, and keep its caption and size."""
    sides = range(size // 2, 2 * size + 1, BUCKET_STEP)
    pairs = [(side, size * size // side // BUCKET_STEP * BUCKET_STEP) for side in sides]
    shapes = sorted({*pairs, *(pair[::-1] for pair in pairs)})
    groups, bucket_of, encode = defaultdict(list), [], _vae(name)
    for row, file in enumerate(files):
        with Image.open(file) as image:
            ratio = image.width / image.height
        bucket_of.append(min(shapes, key=lambda shape: abs(shape[0] / shape[1] - ratio)))
        groups[bucket_of[row]].append(row)

    def fit(image: Image.Image, width: int, height: int) -> Image.Image:
        scale = max(width / image.width, height / image.height)
        resized = int(image.width * scale + 0.5), int(image.height * scale + 0.5)
        return _centre(image.resize(resized, Image.Resampling.LANCZOS), width, height)

    def encode_rows(rows: list[int]) -> Arrays:
        images = [_open(files[row]) for row in rows]
        return encode([fit(image, *bucket_of[rows[0]]) for image in images]) | {
            "original_size": [image.size[::-1] for image in images],
            "caption": [files[row].with_suffix(".txt").read_text("utf-8") for row in rows],
        }

    _save_batches(encode_rows, groups.values(), setting, out)


def dit(name: str, size: int, files: list[Path], setting: Setting, out: Path) -> None:
    """Encode DiT's crop of each photo, and its mirror image."""
    encode = _vae(name)

    def crop(image: Image.Image) -> Any:
        while min(image.size) >= 2 * size:
            image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
        scale = size / min(image.size)
        resized = round(image.width * scale), round(image.height * scale)
        return np.asarray(_centre(image.resize(resized, Image.Resampling.BICUBIC), size, size))

    def encode_rows(rows: list[int]) -> Arrays:
        crops = [crop(_open(files[row])) for row in rows]
        latents = encode([view for x in crops for view in (x, x[:, ::-1])])
        return {field: x.reshape(len(rows), 2, *x.shape[1:]) for field, x in latents.items()}

    _save_batches(encode_rows, [list(range(len(files)))], setting, out)


def embeddings(name: str, files: list[Path], setting: Setting, out: Path) -> None:
    """Encode each photo to an embedding of unit length."""
    from transformers import AutoImageProcessor, AutoModel, logging

    logging.disable_progress_bar()
    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    model = AutoModel.from_pretrained(name, use_kernels=False).eval()

    def encode_rows(rows: list[int]) -> Arrays:
        inputs = processor([_open(files[row]) for row in rows], return_tensors="pt")
        return {"features": torch.nn.functional.normalize(model(**inputs).pooler_output).numpy()}

    _save_batches(encode_rows, [list(range(len(files)))], setting, out)
