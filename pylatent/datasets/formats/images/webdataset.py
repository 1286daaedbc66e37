"""WebDataset's rule for a tar: members whose names differ only in suffixes are one sample."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ....errors import Ambiguous
from ...listing.files import name_of

LABEL_FIELDS = ("cls", "cls.txt", "class", "label")

# The last suffix, and those before it that start with a letter: `.depth.png`, but not `.05.jpg`.
_FIELD = re.compile(r"(\.[^\W\d][^./]*)*\.[^./]*$")
_METADATA_NAMES = re.compile(
    "readme|licen[cs]e|notes|meta(data)?|info|stats|index|manifest|config|classes|labels|captions|"
    "annotations|train|val|test",
    re.IGNORECASE,
)


class Sample(NamedTuple):
    """A row of an archive."""

    key: str  # what follows the archive's path in its id
    path: str  # of its image, or of another of its members if that is missing
    label: int = -1
    problem: str = ""  # why it cannot be read and what to do


def key_of(path: str) -> str:
    """Return the key of a member's sample: its path without the field."""
    return path[: match.start()] if (match := _FIELD.search(path)) else path


def occurrences(paths: Sequence[str]) -> list[int]:
    """Return, for each member, the number of earlier samples that have its key.

    A run of adjoining members starts another sample if it repeats a name of its key's last one.
    Otherwise it joins that one, since a tar may hold all its images first and their labels after.
    """
    numbers: list[int] = []
    last: dict[str, tuple[int, set[str]]] = {}
    for key, group in groupby(paths, key_of):
        run, (number, names) = list(group), last.get(key, (0, set()))
        if not names.isdisjoint(run):
            number, names = number + 1, set()
        last[key] = number, names.union(run)
        numbers += [number] * len(run)
    return numbers


def _before_first_dot(path: str) -> str:
    return path[: len(path) - len(name_of(path))] + name_of(path).partition(".")[0]


def _stem(path: str) -> str:
    return path.rpartition(".")[0] if "." in name_of(path) else path


def without_field(path: str, fields: tuple[str, ...]) -> str | None:
    """Return `path` without its suffix, if that is one of `fields`."""
    lowered = path.lower()
    for name in fields if lowered.endswith(fields) else ():
        if lowered.endswith(f".{name}"):
            return path[: -len(name) - 1]
    return None


def is_field(path: str, name: str) -> bool:
    """Return whether `name` is a member's whole suffix. `jpg` is not that of `1.depth.jpg`."""
    return without_field(path, (name,)) in (key_of(path), _before_first_dot(path))


@dataclass
class Members:
    """The paths in an archive that may belong to samples, by their role."""

    image_field: str | None  # the field of the images, if the user has named one
    images: list[str] = field(default_factory=list)  # distinct
    other_images: list[str] = field(default_factory=list)  # of other fields
    # Each label member's path and value, by its name without the suffix.
    labels: dict[str, tuple[str, int]] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # such as captions
    loose: list[str] = field(default_factory=list)  # rows that are no samples, keyed by their path

    def samples(self, excluded: Sequence[str]) -> list[Sample]:
        """Return a sample for each image, and one with a problem for each that lacks its image.

        The samples of the `excluded` images are not missed.
        """
        images, labels, suffix = self.images, self.labels, self.image_field
        keys = [path[: -len(suffix) - 1] for path in images] if suffix else [*map(key_of, images)]
        present = {*keys, *map(key_of, excluded)}
        if len(set(keys)) < len(keys):
            keys = _unique_keys(images, keys)
        samples, used = [], set()
        for key, path in zip(keys, images, strict=True):
            name = _stem(path) if labels else None
            if labels and name not in labels:
                names = key, key_of(path), _before_first_dot(path)
                name = next(filter(labels.__contains__, names), None)
            samples.append(Sample(key, path, -1 if name is None else labels[name][1]))
            used.add(name)
        unused = {path: label for name, (path, label) in labels.items() if name not in used}
        for path in [*unused, *self.other_images, *_orphans(self.others, present)]:
            if (key := key_of(path)) not in present and _before_first_dot(path) not in present:
                present.add(key)
                remedy = f"Add it, or use `exclude={name_of(path)!r}`."
                problem = f"its {suffix or 'image'} is missing. {remedy}"
                samples.append(Sample(key, path, unused.get(path, -1), problem))
        return samples + [Sample(path, path) for path in self.loose]


def _orphans(others: Sequence[str], keys: set[str]) -> list[str]:
    """Return the members with no image that look like the captions of most other samples."""
    pairs = [(key := key_of(path), path[len(key) :]) for path in others]
    usual = Counter(suffix for key, suffix in pairs if key in keys)
    strays = [(k, suffix) for k, suffix in pairs if k not in keys and 2 * usual[suffix] > len(keys)]
    patterns = set(map(_key_pattern, keys)) if strays else set()
    return [
        key + suffix
        for key, suffix in strays
        if _key_pattern(key) in patterns and not _METADATA_NAMES.fullmatch(name_of(key))
    ]


def _key_pattern(key: str) -> tuple[int, bool, bool]:
    return key.count("/"), name_of(key).isdigit(), any(map(str.isdigit, name_of(key)))


def _unique_keys(images: Sequence[str], keys: list[str]) -> list[str]:
    """Lengthen the keys that several images share. Raise if those are fields of one sample."""
    suffixes: dict[str, list[str]] = {}
    for key, path in zip(keys, images, strict=True):
        suffixes.setdefault(key, []).append(path[len(key) + 1 :].lower())
    patterns = Counter(frozenset(group) for group in suffixes.values() if len(set(group)) > 1)
    for pattern, count in patterns.most_common(1):
        key = next(key for key, group in suffixes.items() if pattern == set(group))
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
