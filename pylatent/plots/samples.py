"""A source: a grid of samples, or of inputs over their reconstructions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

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
from .captions import caption, class_caption, inches, path_caption

DPI = 100
_SMALLEST_CELL, _LARGEST_CELL, _GAP = 56, 160, 4


def sample_figure(
    data: Dataset, rows: int | None, transform: Preprocess, columns: int, seed: int
) -> Figure:
    """Draw a grid of samples, with a line for each episode, or each class if there are several."""
    rng = np.random.default_rng(seed)
    classes = _classes(data, rng)
    title = f"{path_caption(data.source)}: {len(data):,} images"
    rows = rows or (10 if len(classes) > 1 else 5)
    if len(classes) > 1:
        shown = list(classes.items())[:rows]
        lines = [members[:columns] for _, members in shown]
        names = [class_caption(label, data.classes) for label, _ in shown]
        title += f", {f'{rows} of ' * (rows < len(classes))}{len(classes):,} classes"
    elif _has_strips(data):
        names, lines = _strips(data, rows, columns, rng)
    else:
        picks = np.sort(rng.choice(len(data), min(len(data), rows * columns), replace=False))
        lines, names = np.split(picks, range(columns, len(picks), columns)), []
    picks = np.concatenate(lines)
    cells = map(_cell, _unscaled(data, picks, _read(data, picks), transform, seed))
    return _grid([[next(cells) for _ in line] for line in lines], names, title)


def reconstruction_figure(
    data: Dataset, model: Autoencoder, rows: int, transform: Preprocess, columns: int, seed: int
) -> Figure:
    """Draw inputs over their reconstructions, from the classes in turn or an episode a line."""
    data = data.fitted_to(model.input.fitting)
    rng = np.random.default_rng(seed)
    if _has_strips(data):
        names, strips = _strips(data, rows, columns, rng)
    else:
        count = min(len(data), rows * columns)
        turns = [
            (turn, row)
            for members in _classes(data, rng).values()
            for turn, row in enumerate(members[:count])
        ]
        picks = np.array([row for _, row in sorted(turns, key=lambda entry: entry[0])[:count]])
        strips = np.split(picks, range(columns, count, columns))
        names = ["input"] * len(strips)
    picks = np.concatenate(strips)
    frames = list(_read(data, picks))
    inputs = list(_unscaled(data, picks, frames, transform, seed))
    outputs = _reconstructed(model, inputs)
    clean = _unscaled(data, picks, frames, Preprocess(), seed)
    errors = torch.cat([(x - y).flatten() for x, y in zip(outputs, clean, strict=True)])
    psnr = -10 * errors.square().mean().log10()
    if data.fitting.channel_order == "bgr":  # back to the source's colours
        inputs, outputs = [x.flip(0) for x in inputs], [x.flip(0) for x in outputs]
    title = f"{path_caption(data.source)} through {model.architecture}: PSNR {psnr:.1f} dB"
    return paired_figure(inputs, outputs, list(map(len, strips)), names, title)


def paired_figure(
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    lengths: Sequence[int],
    names: Sequence[str],
    title: str,
) -> Figure:
    """Draw named lines of those lengths, each of inputs above their outputs."""
    lines = [
        list(map(_cell, images[start:stop]))
        for start, stop in pairwise(accumulate(lengths, initial=0))
        for images in (inputs, outputs)
    ]
    return _grid(lines, [text for name in names for text in (name, "decoded")], title)


def strips_of(
    starts: Int64s, rows: int, columns: int, rng: np.random.Generator
) -> dict[int, Int64s]:
    """Return rows from the start to the end of some random episodes, by the episode's number."""
    filled = np.flatnonzero(np.diff(starts))
    return {
        number: np.unique(np.linspace(starts[number], starts[number + 1] - 1, columns).astype(int))
        for number in sorted(rng.permutation(filled)[:rows].tolist())
    }


def _has_strips(data: Dataset) -> bool:
    return data.has_episodes and data.selection is None


def _strips(
    data: Dataset, rows: int, columns: int, rng: np.random.Generator
) -> tuple[list[str], list[Int64s]]:
    strips = strips_of(data.table.starts, rows, columns, rng)
    return [caption(data.inputs[number].path) for number in strips], list(strips.values())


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
