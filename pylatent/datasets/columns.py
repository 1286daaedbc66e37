"""The names under which a source's own columns are stored, and the text of a caption."""

import re
from collections.abc import Iterable

from ..common.widening import as_text

CAPTION = "caption"
CAPTION_NAMES = (CAPTION, "text", "txt")  # in any case; the first that a source has is the caption
LABEL_NAMES = ("label", "labels")  # in any case; of integers that are classes

_RESERVED = frozenset(
    {"mu", "logvar", "z", "latent", "features", "patches"}
    | {"labels", "attributes", "id", "ids", "original_size", "crop_top_left"}
)
# A name becomes part of a key in a shard, and of a file's name in an export.
_UNUSABLE = re.compile(r"[/\\\x00-\x1f\ud800-\udfff]")


def stored_names(names: Iterable[str], class_column: str | None = None) -> dict[str, str]:
    """Map each of a source's column names to a distinct name that a store can hold.

    `class_column` becomes "labels", and the first of `CAPTION_NAMES` becomes "caption". Slashes
    become underscores, and a name that is reserved or taken gets "source_" in front.
    """
    names = list(dict.fromkeys(names))
    stored = {name: "labels" for name in names if name == class_column}
    captions = [name for name in names if name.lower() in CAPTION_NAMES and name not in stored]
    if captions:
        first = min(captions, key=lambda x: (CAPTION_NAMES.index(x.lower()), not x.islower(), x))
        stored[first] = CAPTION
    taken = {"", *_RESERVED, *stored.values()}
    # Those that need no change choose first, so that no other takes their name.
    others = sorted(set(names) - set(stored), key=lambda x: (x in taken or x != _usable(x), x))
    for name in others:
        new = _usable(name)
        while new in taken:
            new = f"source_{new}"
        taken.add(new)
        stored[name] = new
    return {name: stored[name] for name in names}


def as_caption(value: object) -> str:
    """Return any value as a caption. The items of a list become its lines."""
    lines = value if isinstance(value, list | tuple) else [value]
    return "\n".join(map(as_text, lines)).replace("\r\n", "\n").strip()


def _usable(name: str) -> str:
    return _UNUSABLE.sub("_", name)
