"""WebDataset's rule for a tar: members whose names differ only in suffixes are one sample."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse, groupby
from typing import NamedTuple

from ....errors import Ambiguous
from ...listing.files import name_of

LABEL_FIELDS = ("cls", "cls.txt", "class", "label")

# The last suffix, and those before it that start with a letter: `.depth.png`, but not `.05.jpg`.
_FIELD = re.compile(r"\.(?:[^\W\d][^./]*\.)*[^./]*$")
_METADATA_NAMES = re.compile(
    "readme|licen[cs]e|notes|meta(data)?|info|stats|index|manifest|config|classes|labels|captions|"
    "annotations|train|val|test",
    re.IGNORECASE,
)


class Samples(NamedTuple):
    """Rows of an archive, as columns."""

    keys: list[str]  # what follows the archive's path in their ids
    paths: list[str]  # of each one's image, or of another of its members if that is missing
    labels: list[int]
    problems: dict[str, str]  # by path: why it cannot be read and what to do


def key_of(path: str) -> str:
    """Return the key of a member's sample: its path without the field."""
    stem, dot, suffix = path.rpartition(".")
    if dot and "." not in stem and "/" not in suffix:  # most names, at a third of the cost
        return stem
    return path[: match.start()] if (match := _FIELD.search(path)) else path


def endings_of(paths: Sequence[str]) -> list[str]:
    """Return what follows each name's first dot, which is all that decides its field."""
    names = map(name_of, paths) if "/" in "".join(paths) else paths
    return [name.partition(".")[2] for name in names]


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


def before_first_dot(path: str) -> str:
    """Return a path without any of its suffixes."""
    return path[: len(path) - len(name_of(path))] + name_of(path).partition(".")[0]


def stem_of_path(path: str) -> str:
    """Return a path without its last suffix."""
    stem, dot, suffix = path.rpartition(".")
    return stem if dot and "/" not in suffix else path


def without_field(path: str, fields: tuple[str, ...]) -> str | None:
    """Return `path` without its suffix, if that is one of `fields`."""
    lowered = path.lower()
    for name in fields if lowered.endswith(fields) else ():
        if lowered.endswith(f".{name}"):
            return path[: -len(name) - 1]
    return None


def is_field(path: str, name: str) -> bool:
    """Return whether `name` is a member's whole suffix. `jpg` is not that of `1.depth.jpg`."""
    return without_field(path, (name,)) in (key_of(path), before_first_dot(path))


class Members(NamedTuple):
    """The paths in an archive that may belong to samples, by their role."""

    image_field: str | None  # the field of the images, if the user has named one
    images: list[str]  # distinct
    other_images: list[str]  # of other fields
    # Of the label members, by their names without the field.
    label_paths: dict[str, str]
    labels: dict[str, int]
    others: list[str]  # such as captions
    loose: list[str]  # rows that are no samples, keyed by their path

    def samples(self, excluded: Sequence[str]) -> Samples:
        """Return a sample for each image, and one with a problem for each that lacks its image.

        The samples of the `excluded` images are not missed.
        """
        images, suffix = self.images, self.image_field
        keys = [path[: -len(suffix) - 1] for path in images] if suffix else [*map(key_of, images)]
        present = set(keys)
        if len(present) < len(keys):
            keys = _unique_keys(images, keys)
        present.update(map(key_of, excluded))
        labels, unused = self._match_labels(keys)
        samples = Samples(keys + self.loose, images + self.loose, labels, {})
        labels += [-1] * len(self.loose)
        for path in [*unused, *self.other_images, *_orphans(self.others, present)]:
            if (key := key_of(path)) not in present and before_first_dot(path) not in present:
                present.add(key)
                remedy = f"Add it, or use `exclude={name_of(path)!r}`."
                samples.problems[path] = f"its {suffix or 'image'} is missing. {remedy}"
                samples.keys.append(key)
                samples.paths.append(path)
                labels.append(unused.get(path, -1))
        return samples

    def _match_labels(self, keys: list[str]) -> tuple[list[int], dict[str, int]]:
        """Return each image's label, and the labels of no image by their paths."""
        if not (labels := self.labels):
            return [-1] * len(keys), {}
        if [*labels] == keys and "." not in "".join(keys):  # as in most shards
            return [*labels.values()], {}
        names: list[str | None] = [*map(stem_of_path, self.images)]
        for number in [number for number, name in enumerate(names) if name not in labels]:
            path = self.images[number]
            others = keys[number], key_of(path), before_first_dot(path)
            names[number] = next(filter(labels.__contains__, others), None)
        unused = filterfalse(set(names).__contains__, labels)
        return (
            [-1 if name is None else labels[name] for name in names],
            {self.label_paths[name]: labels[name] for name in unused},
        )


def _orphans(others: Sequence[str], keys: set[str]) -> list[str]:
    """Return the members with no image that look like the captions of most other samples."""
    own_keys = [*map(key_of, others)]
    if keys.issuperset(own_keys):
        return []
    pairs = [(key, path[len(key) :]) for key, path in zip(own_keys, others, strict=True)]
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
    longer = [
        stem_of_path(p) if len(suffixes[k]) > 1 else k for k, p in zip(keys, images, strict=True)
    ]
    counts = Counter(longer)
    taken = set(images)
    return [
        path if counts[key] > 1 or key in taken else key
        for key, path in zip(longer, images, strict=True)
    ]
