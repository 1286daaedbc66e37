"""A grid of images, each above a few lines of text."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from PIL import Image, ImageOps

from ..store import Store
from .captions import caption, class_caption, inches, wrapped
from .samples import DPI

_SMALLEST_SIDE, _LARGEST_SIDE = 160, 256
_GAP, _TITLE = 12, 34
_FONT_SIZE, _LINE = 8.5, 15  # in points, and in pixels


class Card(NamedTuple):
    """An image of at most the largest side, a line that names it, and its caption."""

    image: Image.Image
    name: str
    text: str


def row_card(store: Store, row: int, image: Image.Image, prefix: str = "") -> Card:
    """Return a card with a row's id, and its caption or else its class."""
    if max(image.size) > _LARGEST_SIDE:
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    elif (factor := _SMALLEST_SIDE // max(image.size)) > 1:  # whole, so that pixels stay square
        image = ImageOps.scale(image, factor, Image.Resampling.NEAREST)
    text = str(store["caption"][row]) if "caption" in store.label_fields else ""
    if not text and "labels" in store.label_fields:
        text = class_caption(int(store["labels"][row]), store.manifest["classes"])
    return Card(image, prefix + store.ids[row], text)


def card_figure(lines: Sequence[Sequence[Card]], title: str) -> Figure:
    """Lay the cards out in pixels, so that the saved picture has the images' own."""
    side = max(_SMALLEST_SIDE, *(card.image.width for line in lines for card in line))
    texts = [[wrapped(card.text, side / DPI, _FONT_SIZE) for card in line] for line in lines]
    tallest = [max(card.image.height for card in line) for line in lines]
    heights = [
        tall + _LINE * (1 + max(map(len, some))) + 2 * _GAP
        for tall, some in zip(tallest, texts, strict=True)
    ]
    width = max((side + _GAP) * max(map(len, lines)), round(DPI * inches([title], 11)) + _GAP)
    sheet = Image.new("RGB", (width + _GAP, _TITLE + sum(heights)), "white")
    figure = Figure((sheet.width / DPI, sheet.height / DPI), DPI)
    axes, top = figure.add_axes((0, 0, 1, 1)), _TITLE
    axes.text(_GAP, _TITLE - _GAP, title, size=11)
    for line, some, tall, height in zip(lines, texts, tallest, heights, strict=True):
        for place, (card, text) in enumerate(zip(line, some, strict=True)):
            left, base = _GAP + place * (side + _GAP), top + tall
            sheet.paste(card.image, (left, base - card.image.height))
            name = _fitted(card.name, side)
            axes.text(left, base + _LINE, name, size=_FONT_SIZE - 1, color="dimgrey")
            for number, words in enumerate(text, 2):
                axes.text(left, base + number * _LINE, words, size=_FONT_SIZE)
        top += height
    axes.imshow(sheet, interpolation="none")
    axes.set_axis_off()
    return figure


def _fitted(name: str, pixels: int) -> str:
    shorter = (caption(name, most) for most in range(pixels // 5, 3, -2))
    return next(text for text in shorter if DPI * inches([text], _FONT_SIZE - 1) <= pixels)
