"""A source: a grid of samples, or of inputs over their reconstructions."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from ..common.rows import Int64s, grouped
from ..datasets import Dataset
from ..datasets.loader.loader import bind_transform
from ..images.fit import Frames
from ..kernels import Preprocess
from ..models.base import Autoencoder
from .captions import class_caption, inches, path_caption

DPI = 100
_SMALLEST_CELL, _LARGEST_CELL, _GAP = 56, 160, 4


def sample_figure(
    data: Dataset, rows: int | None, transform: Preprocess, columns: int, seed: int
) -> Figure:
    """Draw a grid of samples, with a line for each class where there are several."""
    rng = np.random.default_rng(seed)
    classes = _classes(data, rng)
    title = f"{path_caption(data.source)}: {len(data):,} images"
    rows = rows or (10 if len(classes) > 1 else 5)
    if len(classes) > 1:
        shown = list(classes.items())[:rows]
        lines = [members[:columns] for _, members in shown]
        names = [class_caption(label, data.classes) for label, _ in shown]
        title += f", {f'{rows} of ' * (rows < len(classes))}{len(classes):,} classes"
    else:
        picks = np.sort(rng.choice(len(data), min(len(data), rows * columns), replace=False))
        lines, names = np.split(picks, range(columns, len(picks), columns)), []
    picks = np.concatenate(lines)
    cells = map(_cell, _unscaled(data, picks, _read(data, picks), transform, seed))
    return _grid([[next(cells) for _ in line] for line in lines], names, title)


def reconstruction_figure(
    data: Dataset, model: Autoencoder, rows: int, transform: Preprocess, columns: int, seed: int
) -> Figure:
    """Draw inputs over their reconstructions, taking from the classes in turn."""
    data = data.fitted_to(model.input.fitting)
    rng = np.random.default_rng(seed)
    count = min(len(data), rows * columns)
    turns = [
        (turn, row)
        for members in _classes(data, rng).values()
        for turn, row in enumerate(members[:count])
    ]
    picks = np.array([row for _, row in sorted(turns, key=lambda entry: entry[0])[:count]])
    frames = list(_read(data, picks))
    inputs = list(_unscaled(data, picks, frames, transform, seed))
    outputs = _reconstructed(model, inputs)
    clean = _unscaled(data, picks, frames, Preprocess(), seed)
    errors = torch.cat([(x - y).flatten() for x, y in zip(outputs, clean, strict=True)])
    psnr = -10 * errors.square().mean().log10()
    if data.fitting.channel_order == "bgr":  # back to the source's colours
        inputs, outputs = [x.flip(0) for x in inputs], [x.flip(0) for x in outputs]
    lines = [
        list(map(_cell, images[start : start + columns]))
        for start in range(0, count, columns)
        for images in (inputs, outputs)
    ]
    title = f"{path_caption(data.source)} through {model.architecture}: PSNR {psnr:.1f} dB"
    return _grid(lines, ["input", "decoded"] * (len(lines) // 2), title)


def _reconstructed(model: Autoencoder, images: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Reconstruct fitted (C, H, W) images, in a batch for each shape."""
    outputs: dict[int, torch.Tensor] = {}
    for shape in {image.shape for image in images}:
        places = [at for at, image in enumerate(images) if image.shape == shape]
        batch = torch.stack([images[at] for at in places]).permute(0, 2, 3, 1)
        sized = model.fitted(shape[1:], "squash", "rgb")  # so nothing is fitted twice
        outputs |= zip(places, sized.reconstruct(batch, max_value=1).float().cpu(), strict=True)
    return [outputs[at] for at in range(len(images))]


def _classes(data: Dataset, rng: np.random.Generator) -> dict[int, Int64s]:
    """Return each label's rows, shuffled."""
    labels = np.zeros(len(data), np.int64) if data.labels is None else data.labels
    return {label: rng.permutation(members) for label, members in grouped(labels)}


def _read(data: Dataset, rows: Int64s) -> Iterable[Frames]:
    """Read these rows. Arrays take one pass that keeps nothing else, as they may be huge."""
    if data.is_encoded:
        return (data[row] for row in rows.tolist())
    if not data.fitting.buckets:
        return data.subset(rows).in_memory().frames
    numbers = rows if data.selection is None else data.selection[rows]
    frames: dict[int, Frames] = {}  # each input may have a bucket of its own
    for _, places, _ in data.table.by_input(numbers):
        frames |= zip(places.tolist(), data.subset(rows[places]).in_memory().frames, strict=True)
    return [frames[at] for at in range(len(rows))]


def _unscaled(
    data: Dataset, rows: Int64s, images: Iterable[Frames], transform: Preprocess, seed: int
) -> Iterator[torch.Tensor]:
    """Yield (C, H, W) in [0, 1], augmented as in a Loader's first epoch."""
    transform = bind_transform(transform, data, transform.training, seed)
    mean, std = (torch.tensor(x).reshape(-1, 1, 1) for x in (transform.mean, transform.std))
    for row, image in zip(rows.tolist(), images, strict=True):
        x = transform(image, [row], 0).float() * std + mean
        yield (x * ((transform.max_value or 255) / data.max_value)).clamp(0, 1)


def as_image(image: torch.Tensor) -> Image.Image:
    """Convert (C, H, W) in [0, 1]. Unless it is RGB, show channel 0."""
    planes = image if len(image) == 3 else image[:1].expand(3, -1, -1)
    return Image.fromarray(planes.mul(255).round_().clamp_(0, 255).byte().permute(1, 2, 0).numpy())


def _cell(image: torch.Tensor) -> Image.Image:
    """Enlarge by a whole factor, so pixels stay square."""
    cell = as_image(image)
    if max(cell.size) > _LARGEST_CELL:
        cell.thumbnail((_LARGEST_CELL, _LARGEST_CELL))
        return cell
    return ImageOps.scale(cell, -(-_SMALLEST_CELL // max(cell.size)), Image.Resampling.NEAREST)


def _grid(lines: Sequence[Sequence[Image.Image]], names: Sequence[str], title: str) -> Figure:
    """Lay the cells out in pixels, so that the saved picture has the images' own."""
    width, height = np.max([cell.size for line in lines for cell in line], 0) + _GAP
    sheet = Image.new("RGB", (width * max(map(len, lines)), height * len(lines)), "white")
    for y, line in enumerate(lines):
        for x, cell in enumerate(line):
            corner = x * width + (width - cell.width) // 2, y * height + (height - cell.height) // 2
            sheet.paste(cell, corner)
    left = 8 + (8 + round(DPI * inches(names, 10)) if names else 0)
    size = left + max(sheet.width, round(DPI * inches([title], 11))) + 8, sheet.height + 42
    figure = Figure((size[0] / DPI, size[1] / DPI), DPI)
    across, up = 1 / size[0], 1 / size[1]
    axes = figure.add_axes((left * across, 8 * up, sheet.width * across, sheet.height * up))
    axes.imshow(sheet, interpolation="none")
    axes.set_title(title, loc="left", size=11)
    axes.set(xticks=[], frame_on=False)
    axes.set_yticks((np.arange(len(names)) + 0.5) * height, names, size=10)
    axes.tick_params(length=0)
    return figure
