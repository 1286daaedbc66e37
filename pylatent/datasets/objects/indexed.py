"""Any object with a length and an item for each position, such as a map-style torch Dataset."""

import json
import os
import pickle
import random
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...common import accounting
from ...common.rows import Arrays, Int64s
from ...errors import Ambiguous, PylatentError, cause
from ...images.codecs.bitmap import BadImage
from ..columns import CAPTION, LABEL_NAMES, as_caption, stored_names
from ..format import Options
from ..input import CLASS_COLUMN, Column
from .fields import (
    JSON,
    TEXT,
    Fields,
    as_pixels,
    as_value,
    column_for,
    fields_of,
    has_text_form,
    image_rank,
)
from .items import RANDOM, Items, Picture, item_error

_SAMPLED = 32  # items, to find the columns and to see whether they are random
_OBJECT = "value that is no number, array or text"


class IndexedItems(Items):
    """Reads one item at a time, since a dataset need not be safe for threads."""

    def __init__(self, dataset: Any, options: Options, classes: Sequence[str] = ()) -> None:
        super().__init__(dataset)
        self._options = options
        numbers = np.unique(np.linspace(0, self.count - 1, _SAMPLED).round().astype(int)).tolist()
        samples = self._samples(numbers)
        first = next(iter(samples))
        try:
            self._key = _image_field(list(samples.values()), options.key)
            self.label = _label_field(list(samples.values()), self._key, options.label_key)
        except Ambiguous as error:
            raise Ambiguous(f"item {first}: {error}") from None
        self._find_columns(list(samples.values()))
        self.classes = classes if self.label else ()
        self._refuse_normalised(samples[first].get(self._key))
        for number in (list(samples) * _SAMPLED)[:_SAMPLED]:
            self._check_sample(number)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._own_lock = threading.Lock()

    def read_pictures(self, numbers: Int64s) -> Iterator[Picture]:
        return (self._read(number)[0] for number in numbers.tolist())

    def read_columns(self, numbers: Int64s) -> Arrays:
        columns = {
            name: np.full(len(numbers), "", object)
            if column == TEXT
            else np.zeros((len(numbers), *column.shape), column.dtype)
            for name, column in self.label_columns.items()
        }
        # It is read even without columns, so that its image is then seen twice.
        for row, number in enumerate(numbers.tolist()):
            picture, values = self._read(number)
            self.checked(number, picture)
            for name in columns:
                columns[name][row] = values.get(
                    name, -1 if name == "labels" else columns[name][row]
                )
        return columns

    def _fields(self, number: int) -> Fields:
        try:
            return fields_of(self.dataset[number])
        except Exception as error:  # the user's own code
            problem = f"the dataset raised {type(error).__name__} ({cause(error)}). Fix that."
            raise item_error(number, problem, error) from error

    def _read(self, number: int) -> tuple[Picture, Fields]:
        """Return an item's image and its values by column. A bad item has an error for an image."""
        try:
            with self._own_lock:
                fields = self._fields(number)
                image, values = fields.get(self._key), self._values(fields)
                if not isinstance(image, str | os.PathLike | bytes):
                    image = as_pixels(image, self._options.layout, self._options.pixel_range)
        except Ambiguous as error:
            return Picture(Ambiguous(f"item {number}: {error}")), {}
        except BadImage as error:
            return Picture(item_error(number, str(error))), {}
        except PylatentError as error:
            return Picture(error), {}
        except Exception as error:  # from Pillow, which loads an image only now
            problem = f"is damaged or unreadable ({cause(error)}). Restore it."
            return Picture(item_error(number, problem, error)), {}
        is_path = isinstance(image, str | os.PathLike)
        return Picture.at(number, image) if is_path else Picture.of(image), values  # type: ignore[arg-type]

    def _values(self, fields: Fields) -> Fields:
        if extra := fields.keys() - self._known:
            raise BadImage(f"has a {min(extra)!r}, which other items lack. Give all the same.")
        values: Fields = {
            name: as_value(x, fields.get(x), column) for x, (name, column) in self._kept.items()
        }
        if (CAPTION, JSON) in self._kept.values():
            values[CAPTION] = as_caption(json.loads(values[CAPTION] or "null"))
        if self.label:
            label = -1 if fields.get(self.label) is None else fields[self.label]
            if not isinstance(label, int) or label < -1:
                raise BadImage(f"has the label {label!r}. Count from 0, with -1 for none.")
            values["labels"] = label
        return values

    def _samples(self, numbers: list[int]) -> dict[int, Fields]:
        """Return the items that can be read, without their images' pixels."""
        samples, errors = {}, []
        for number in numbers:
            try:
                samples[number] = {x: _outline(value) for x, value in self._fields(number).items()}
            except PylatentError as error:  # it fails when it is read
                errors.append(error)
        if not samples:
            raise errors[0]
        return samples

    def _find_columns(self, samples: list[Fields]) -> None:
        self._known = _names_in(samples)
        found: dict[str, Column] = {}
        self.unread = {}
        for name in self._known:
            values = [sample.get(name) for sample in samples]
            if name in (self._key, self.label):
                continue
            if max(map(image_rank, values)) == 2:
                accounting.add(self.unread, accounting.OTHER_IMAGE, name)
            elif not has_text_form(values):
                accounting.add(self.unread, _OBJECT, name)
            else:
                found[name] = column_for(values)
        asked = {name: _name_of(name, column) for name, column in found.items()}
        stored = stored_names(asked.values())
        self._kept = {name: (stored[asked[name]], column) for name, column in found.items()}
        for field, (name, column) in self._kept.items():
            if name == CAPTION and column != TEXT:
                self._kept[field] = name, JSON
        kept = {name: TEXT if column == JSON else column for name, column in self._kept.values()}
        self.label_columns = (CLASS_COLUMN if self.label else {}) | kept

    def _refuse_normalised(self, image: object) -> None:
        """Look for the transform itself, since it may leave bright images between 0 and 1."""
        is_assumed = isinstance(image, np.ndarray) and not self._options.pixel_range
        if is_assumed and _has_normalize(self.dataset, set()):
            raise Ambiguous(
                "the dataset normalises its images, and the model would do so again. Take "
                "Normalize out, or give black and white with `pixel_range`, as in -1,1."
            )

    def _check_sample(self, number: int) -> None:
        """Raise if an item is random, or if the options have to say how to read it."""
        states, seen = [_random_state()], []
        for _ in range(2):
            picture, values = self._read(number)
            if isinstance(picture.data, Ambiguous):
                raise picture.data
            states.append(_random_state())
            seen.append((picture.hash, ascii([np.asarray(x).tolist() for x in values.values()])))
        if seen[0] != seen[1]:
            raise item_error(number, f"is not the same each time that it is read. {RANDOM}")
        # This shows a transform that seldom applies. One seeded by the item ends in one state.
        if len(set(states)) == len(states):
            raise item_error(number, f"reading it draws random numbers. {RANDOM}")


def _names_in(samples: list[Fields]) -> list[str]:
    return list({name: None for sample in samples for name in sample})


def _outline(value: object) -> object:
    """Return what stands for a value when the columns are chosen: of an image, only its kind."""
    if image_rank(value) < 2:
        return value
    is_array = isinstance(value, np.ndarray)
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if is_array else b""  # type: ignore[attr-defined]


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _has_normalize(holder: object, seen: set[int]) -> bool:
    if id(holder) in seen:
        return False
    seen.add(id(holder))
    if isinstance(holder, list | tuple | torch.nn.Sequential):
        inner = list(holder[:100])
    else:
        names = ("dataset", "datasets", "transform", "transforms")
        inner = [vars(holder).get(name) for name in names] if hasattr(holder, "__dict__") else []
    return type(holder).__name__ == "Normalize" or any(_has_normalize(x, seen) for x in inner)


def _name_of(field: str, column: Column) -> str:
    """Return the name of a value's column. A tuple's values have only their positions."""
    if field == "1":
        return CAPTION if column == TEXT else "targets"
    return f"value_{field}" if field.isdecimal() else field


def _image_field(samples: list[Fields], key: str | None) -> str:
    names = _names_in(samples)
    if key is not None and key not in names:
        raise Ambiguous(f"has no {key!r}, but {', '.join(map(repr, names))}. Check `key`.")
    ranks = {name: max(image_rank(sample.get(name)) for sample in samples) for name in names}
    if key is not None or ranks.get("0") or len(names) == 1:
        return key or names[0]
    found = [name for name in names if 0 < ranks[name] == max(ranks.values())]
    if len(found) != 1:
        problem = "several images" if found else "no image among"
        raise Ambiguous(
            f"has {problem}: {', '.join(map(repr, found or names))}. Name the image with `key`."
        )
    return found[0]


def _label_field(samples: list[Fields], image: str, key: str | None) -> str | None:
    def is_class(name: str) -> bool:
        values = [sample[name] for sample in samples if sample.get(name) is not None]
        return bool(values) and all(isinstance(value, int) and value >= -1 for value in values)

    if key is not None and not is_class(key):
        raise Ambiguous(f"has no integer from -1 on under {key!r}. Check `label_key`.")
    names = [x for x in samples[0] if x.lower() in (*LABEL_NAMES, "target", "1") and x != image]
    return key or next(filter(is_class, names), None)
