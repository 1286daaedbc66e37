"""Users' names as captions."""

import textwrap
from collections.abc import Iterable, Sequence

from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.textpath import text_to_path

from ..io.locations import Location
from ..io.remote import resolved

# Matplotlib's own, then common ones for the scripts that it lacks.
FONTS = (
    *("DejaVu Sans", "Noto Sans CJK JP", "Droid Sans Fallback", "Arial Unicode MS"),
    *("Noto Sans Devanagari", "Noto Sans Bengali", "Noto Sans Tamil", "Noto Sans Thai"),
)
_MAX_LINES = 6


def installed_fonts() -> list[str]:
    """Return those of FONTS that Matplotlib finds."""
    installed = set(fontManager.get_font_names())
    return [name for name in FONTS if name in installed]


def _drawable(text: str) -> str:
    """Write letters that no font has as escapes, not as identical boxes."""
    fonts = [get_font(findfont(name)) for name in installed_fonts()]
    return "".join(
        letter
        if letter.isprintable() and any(font.get_char_index(ord(letter)) for font in fonts)
        else ascii(letter)[1:-1]
        for letter in text
    )


def wrapped(text: str, width: float, size: float) -> list[str]:
    """Break text into a few lines of at most `width` inches. An ellipsis marks what is cut."""
    letters = round(width * 72 / size * 2)  # of half an em, which is less than most are
    shown = _drawable(" ".join(text.split())[: letters * _MAX_LINES + 1])
    while True:
        lines = textwrap.wrap(shown, letters)
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES - 1 :] = [lines[_MAX_LINES - 1] + "…"]
        if (widest := inches(lines, size)) <= width or letters == 1:
            return lines
        letters = max(int(letters * width / widest), 1)


def caption(text: object, most: int = 28) -> str:
    """Shorten text to one line that the fonts can draw."""
    shown = _drawable(str(text))
    # Long names often differ only at their end.
    return shown if len(shown) <= most else f"{shown[: most // 2]}…{shown[1 - most // 2 :]}"


def path_caption(path: Location | None) -> str:
    """Name a source or a store."""
    return caption(resolved(path).name) if path else "arrays"


def class_caption(label: int, classes: Sequence[str]) -> str:
    """Name a label's class, or give its number."""
    return "no label" if label < 0 else caption(classes[label] if label < len(classes) else label)


def inches(texts: Iterable[str], size: float) -> float:
    """Return the width of the widest text."""
    font, measure = FontProperties(size=size), text_to_path.get_text_width_height_descent
    return max((measure(text, font, False)[0] for text in texts), default=0) / 72
