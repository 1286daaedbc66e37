"""Users' names as captions."""

from collections.abc import Sequence
from pathlib import Path


def caption(text: object, most: int = 28) -> str:
    """On one line, and without the stray bytes that a file name may hold."""
    shown = "".join(letter if letter.isprintable() else "?" for letter in str(text))
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"


def path_caption(path: Path | None) -> str:
    return caption(path.resolve().name) if path else "arrays"


def class_caption(label: int, classes: Sequence[str]) -> str:
    return "no label" if label < 0 else caption(classes[label] if label < len(classes) else label)
