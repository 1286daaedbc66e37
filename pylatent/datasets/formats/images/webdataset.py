"""WebDataset's rule for a tar: the members that share a name, but for suffixes, are one sample."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ....errors import Ambiguous
from ...listing.files import name_of

LABEL_FIELDS = ("cls", "cls.txt", "class", "label")

# The last suffix, and those before it that start with a letter: `.depth.png`, but not `.05.jpg`.
_FIELD = re.compile(r"(\.[^\W\d][^./]*)*\.[^./]*$")
_NOTES = re.compile(
    "readme|licen[cs]e|notes|meta(data)?|info|stats|index|manifest|config|classes|labels|captions|"
    "annotations|train|val|test",
    re.IGNORECASE,
)


class Sample(NamedTuple):
    key: str  # what follows the archive's path in its id
    path: str  # of its image, or of what it has in place of one
    label: int = -1
    problem: str = ""


def key_of(path: str) -> str:
    return _FIELD.sub("", path)


def _first_part(path: str) -> str:
    return path[: len(path) - len(name_of(path))] + name_of(path).partition(".")[0]


def _stem(path: str) -> str:
    return path.rpartition(".")[0] if "." in name_of(path) else path


def without_field(path: str, fields: Iterable[str]) -> str | None:
    """Return `path` without its suffix, if that is one of `fields`."""
    lowered = path.lower()
    return next((path[: -len(f) - 1] for f in fields if lowered.endswith(f".{f}")), None)


def is_field(path: str, field: str) -> bool:
    """Tell whether `field` is a member's whole suffix. `jpg` is not that of `1.depth.jpg`."""
    return without_field(path, [field]) in (key_of(path), _first_part(path))


def group_samples(
    images: Sequence[str],
    labels: Mapping[str, tuple[str, int]],
    others: Sequence[str],
    other_images: Sequence[str],
    excluded: Sequence[str],
    field: str | None,
) -> list[Sample]:
    """Return a sample for each image, and one with a problem for each that lacks its image.

    Args:
        images: distinct paths. With `field`, those that have it; the rest are `other_images`.
        labels: each label member's path and value, by its name without the suffix.
        others: the members that are neither, such as captions.
        excluded: the images that are left out on purpose, whose samples are not missed.
    """
    keys = [path[: -len(field) - 1] for path in images] if field else list(map(key_of, images))
    present = {*keys, *map(key_of, excluded)}
    if len(set(keys)) < len(keys):
        keys = _distinct(images, keys)
    samples, used = [], set()
    for key, path in zip(keys, images, strict=True):
        names = (_stem(path), key, key_of(path), _first_part(path)) if labels else ()
        name = next(filter(labels.__contains__, names), None)
        samples.append(Sample(key, path, -1 if name is None else labels[name][1]))
        used.add(name)
    unused = {path: label for name, (path, label) in labels.items() if name not in used}
    for path in [*unused, *other_images, *_companions(others, present)]:
        if (key := key_of(path)) not in present and _first_part(path) not in present:
            present.add(key)
            problem = (
                f"its {field or 'image'} is missing. Add that, or `exclude={name_of(path)!r}`."
            )
            samples.append(Sample(key, path, unused.get(path, -1), problem))
    return samples


def _companions(others: Sequence[str], keys: set[str]) -> list[str]:
    """Return the members that are named like a sample's, with a suffix that most samples have."""
    pairs = [(key := key_of(path), path[len(key) :]) for path in others]
    usual = Counter(suffix for key, suffix in pairs if key in keys)
    strays = [(k, suffix) for k, suffix in pairs if k not in keys and 2 * usual[suffix] > len(keys)]
    forms = set(map(_form, keys)) if strays else set()
    return [
        key + suffix
        for key, suffix in strays
        if _form(key) in forms and not _NOTES.fullmatch(name_of(key))
    ]


def _form(key: str) -> tuple[int, bool, bool]:
    return key.count("/"), name_of(key).isdigit(), any(map(str.isdigit, name_of(key)))


def _distinct(images: Sequence[str], keys: list[str]) -> list[str]:
    """Lengthen the keys that several images share, unless those are the fields of a sample."""
    suffixes: dict[str, list[str]] = {}
    for key, path in zip(keys, images, strict=True):
        suffixes.setdefault(key, []).append(path[len(key) + 1 :].lower())
    patterns = Counter(frozenset(some) for some in suffixes.values() if len(set(some)) > 1)
    for pattern, count in patterns.most_common(1):
        key = next(key for key, some in suffixes.items() if pattern == set(some))
        # Fields recur, where the parts of `www.example.com.png` do not.
        if 2 * count >= len(suffixes) and (count > 1 or name_of(key).isdigit()):
            raise Ambiguous(
                f"{key} has the images {' and '.join(suffixes[key][:4])}. Say which with `key`, "
                "or unpack the archive to store them all."
            )
    longer = [_stem(p) if len(suffixes[k]) > 1 else k for k, p in zip(keys, images, strict=True)]
    counts = Counter(longer)
    taken = set(images)
    return [
        path if counts[key] > 1 or key in taken else key
        for key, path in zip(longer, images, strict=True)
    ]
