"""What a table's columns are: its images, its classes, and those that are kept with the rows."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ....common.accounting import OTHER_BYTES, OTHER_IMAGE, some_of
from ....common.rows import Arrays, Int64s
from ....errors import Ambiguous
from ....images.signatures import SUFFIXES
from ...columns import CAPTION, LABEL_NAMES, as_caption, stored_names
from ...format import Options
from ...input import CLASS_COLUMN, Column
from .values import column_values, holds_bytes, is_binary, is_list, is_text, plain_type

NULLS = "nulls"  # the column that names each row's null values

_IMAGE_NAMES = frozenset({"image", "img", *(suffix[1:] for suffix in SUFFIXES)})
_TEXT = Column("str")

Features = Mapping[str, Mapping[str, Any]]  # what `datasets` says of each column


@dataclass(frozen=True)
class Schema:
    """How a table is read. Column names are the table's own."""

    images: str
    has_paths_only: bool  # the column of images is one of strings
    label: str | None
    has_named_labels: bool  # the column of labels is one of strings
    classes: tuple[str, ...]
    # None for a column of Arrow's null type, which is what one that is all empty becomes.
    kept: tuple[tuple[str, Column | None], ...]
    nested: frozenset[str]  # the kept columns that become JSON, in which no null is lost
    unread: tuple[tuple[str, str], ...]  # the other columns, each with the reason
    has_status: bool  # as img2dataset's, which has a row for each download that failed
    records_nulls: bool = False

    @classmethod
    def of(cls, schema: Any, options: Options) -> "Schema":
        """Interpret an Arrow schema. Raise Ambiguous if the options have to say more."""
        types = {field.name: plain_type(field.type) for field in schema}
        if len(types) < len(schema):
            raise Ambiguous("two of its columns have the same name. Rename one.")
        features = _features(schema)
        images = _image_column(types, features, options.key)
        label = _label_column(types, features, options.label_key)
        others = {name: kind for name, kind in types.items() if name not in (images, label)}
        unread = {
            name: OTHER_IMAGE if _is_image(kind, features[name]) else OTHER_BYTES
            for name, kind in others.items()
            if holds_bytes(kind)
        }
        kept = {x: _column(schema.field(x).type, features[x]) for x in others if x not in unread}
        kept |= {x: _TEXT for x, name in stored_names(kept).items() if name == CAPTION and kept[x]}
        return cls(
            images=images,
            has_paths_only=is_text(types[images]),
            label=label,
            has_named_labels=label is not None and is_text(types[label]),
            classes=tuple(map(str, features[label].get("names") or ())) if label else (),
            kept=tuple(kept.items()),
            nested=frozenset(x for x in kept if kept[x] == _TEXT and pa.types.is_nested(types[x])),
            unread=tuple(unread.items()),
            has_status=is_binary(types[images])
            and {"url", "error_message"} <= types.keys()
            and is_text(types.get("status", pa.null())),
        )

    @property
    def sources(self) -> list[str]:
        """The columns that `convert` takes."""
        return [*filter(None, [self.label]), *dict(self.kept)]

    @cached_property
    def _names(self) -> dict[str, str]:
        names = stored_names(self.sources, self.label)
        taken = {*names.values()} - {NULLS}
        spare = next(
            x for n in range(1, len(names) + 2) if (x := "source_" * n + NULLS) not in taken
        )
        return {name: spare if stored == NULLS else stored for name, stored in names.items()}

    @property
    def columns(self) -> dict[str, Column]:
        """The columns of a store."""
        kept = {self._names[name]: column or _TEXT for name, column in self.kept}
        nulls = {NULLS: _TEXT} if self.records_nulls else {}
        return (CLASS_COLUMN if self.label else {}) | kept | nulls

    def with_nulls(self, paths: Iterable[tuple[str, ...]] | None) -> "Schema":
        """Return the schema for tables that have nulls there. None stands for anywhere."""
        names = dict(self.kept).keys() - self.nested
        return replace(self, records_nulls=bool(names if paths is None else names & _tops(paths)))

    def difference(self, other: "Schema") -> str | None:
        """Return why a table of the `other` schema cannot be read as one of this."""
        ours, theirs = {self.images, *self.sources}, {other.images, *other.sources}
        if extra := sorted(theirs - ours):
            return f"has the column {extra[0]!r}, which other tables lack"
        if missing := sorted(ours - theirs):
            return f"lacks the column {missing[0]!r}, which other tables have"
        if (self.label, self.has_named_labels) != (other.label, other.has_named_labels):
            return f"its column {self.label or other.label!r} has another type than in other tables"
        if self.classes != other.classes and not self.has_named_labels:
            return f"its column {self.label!r} has other class names than in other tables"
        kept = dict(self.kept)
        for name, column in other.kept:
            if column and (column, name in other.nested) != (kept.get(name), name in self.nested):
                return f"its column {name!r} has another type than in other tables"
        return None

    def convert(self, batch: Mapping[str, Any], rows: int) -> Arrays:
        """Return that many rows of `sources`, given as plain arrays, as the columns of a store."""
        columns = {"labels": self._labels(batch[self.label])} if self.label else {}
        nulls: list[list[str]] = [[] for _ in range(rows)]
        for source, column in self.kept:
            name = self._names[source]
            columns[name], is_null = column_values(batch[source], column or _TEXT)
            if name == CAPTION and source in self.nested:
                columns[name][:] = [as_caption(json.loads(x or "null")) for x in columns[name]]
            if source in self.nested or not is_null.any():
                continue
            if not self.records_nulls:
                raise ValueError(f"its column {source} has nulls that its statistics leave out")
            is_whole = is_null.reshape(rows, -1).all(1)
            for row in np.flatnonzero(is_whole).tolist():
                nulls[row].append(name)
            is_null[is_whole] = False
            for row, *place in np.argwhere(is_null).tolist():
                nulls[row].append(f"{name}{place}")
        if self.records_nulls:
            columns[NULLS] = np.array([json.dumps(x, ensure_ascii=False) for x in nulls], object)
        return columns

    def no_rows(self) -> Arrays:
        """Return the columns of a store, empty."""
        return {
            name: np.empty((0, *shape), object if dtype == "str" else dtype)
            for name, (dtype, shape) in self.columns.items()
        }

    def _labels(self, array: Any) -> Int64s:
        if self.has_named_labels:
            numbers = {None: -1} | {name: number for number, name in enumerate(self.classes)}
            return np.array([numbers[name] for name in array.to_pylist()], np.int64)
        labels, is_null = column_values(array, CLASS_COLUMN["labels"])
        labels[is_null] = -1
        is_bad = (labels < -1) | (labels >= (len(self.classes) or np.inf))
        if is_bad.any():
            count = f" its {len(self.classes):,} classes" * bool(self.classes)
            raise Ambiguous(
                f"its column {self.label!r} has the label {labels[is_bad][0]}. "
                f"Count{count} from 0, with -1 for none."
            )
        return labels


def _tops(paths: Iterable[tuple[str, ...]]) -> set[str]:
    return {path[0] for path in paths}


def _features(schema: Any) -> Features:
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    found = described.get("info", {}).get("features") or {}
    return {name: x if isinstance(x := found.get(name), dict) else {} for name in schema.names}


def _is_image(kind: Any, feature: Mapping[str, Any]) -> bool:
    """Return whether a column is a struct of bytes and a path, and not audio or the like."""
    if not pa.types.is_struct(kind) or feature.get("_type", "Image") != "Image":
        return False
    fields = {field.name: plain_type(field.type) for field in kind}
    data, path = fields.pop("bytes", None), fields.pop("path", pa.null())
    is_data = data is not None and (is_binary(data) or data == pa.null())
    return is_data and not fields and (is_text(path) or path == pa.null())


def _image_column(types: Mapping[str, Any], features: Features, key: str | None) -> str:
    structs = [name for name, kind in types.items() if _is_image(kind, features[name])]
    binary = [name for name, kind in types.items() if is_binary(kind)]
    if key and (key in (*structs, *binary) or is_text(types.get(key, pa.null()))):
        return key
    found = structs or [name for name in binary if name.lower() in _IMAGE_NAMES] or binary
    if key is None and len(found) == 1:
        return found[0]
    if key is None and found:
        raise Ambiguous(f"has several columns of images: {_quoted(found)}. Choose one with `key`.")
    if key and key in types:
        raise Ambiguous(
            f"its column {key!r} is {types[key]}. Name one that has one image file in each row, as "
            "bytes or as a path, with `key`."
        )
    if key is not None:
        raise Ambiguous(f"has no column {key!r}, but {_quoted(types)}. Check `key`.")
    raise Ambiguous(
        f"has no column of images among {_quoted(types)}. Name a column of paths with `key`, or "
        "leave the file out with `exclude`."
    )


def _label_column(types: Mapping[str, Any], features: Features, key: str | None) -> str | None:
    integers = [name for name, kind in types.items() if pa.types.is_integer(kind)]
    if key is None:
        classes = [name for name in integers if features[name].get("_type") == "ClassLabel"]
        found = [name for name in classes or integers if name.lower() in LABEL_NAMES] or classes
        if len(found) > 1:
            raise Ambiguous(
                f"has several columns of classes: {_quoted(found)}. Choose one with `label_key`; "
                "the others are kept too."
            )
        return found[0] if found else None
    if key not in types:
        raise Ambiguous(f"has no column {key!r}, but {_quoted(types)}. Check `label_key`.")
    if not (key in integers or is_text(types[key]) or types[key] == pa.bool_()):
        raise Ambiguous(
            f"its column {key!r} is {types[key]}. Name one of integers or strings with `label_key`."
        )
    return key


def _column(declared: Any, feature: Mapping[str, Any]) -> Column | None:
    kind, shape = plain_type(declared), list[int]()
    if kind == pa.null():
        return None
    while pa.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = plain_type(kind.value_type)
    # An Array2D or the like of `datasets` is a list of lists, whose first side may be left open.
    if (sides := feature.get("shape")) and all(type(side) is int for side in sides):
        shape = sides
        while is_list(kind):
            kind = plain_type(kind.value_type)
    elif isinstance(declared, pa.FixedShapeTensorType) and not declared.permutation:
        shape = declared.shape
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_():
        return Column(np.dtype(kind.to_pandas_dtype()).name, tuple(shape))
    return _TEXT


def _quoted(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    return ", ".join(quoted) if len(quoted) <= 20 else some_of(quoted)
