"""TFRecords of tf.train.Example, as ImageNet's are, read without TensorFlow."""

import json
import re
import struct
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import cache
from typing import IO, Any

import numpy as np

from ...common.accounting import METADATA
from ...common.rows import Arrays, Int64s
from ...errors import Ambiguous, PylatentError, cause, import_extra
from ...images.codecs.bitmap import BadImage
from ...io.compression import open_decompressed
from ...io.files import File
from ..dataset import Dataset
from ..encoded import EncodedInput
from ..format import Format, Options, choose_files
from ..gather import InputTable
from ..input import CLASS_COLUMN
from ..listing.files import Listing, folder_of, join_path, merge_sorted, name_of
from ..listing.splits import by_split

# A TensorFlow checkpoint is named like a shard: model.data-00000-of-00001.
_NAME = re.compile(r"((?<!\.data)-\d+-of-\d+|\.tfrec(ords?)?)(\.gz)?$", re.IGNORECASE)
_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that
_CHECKSUM_BYTES = 4
_IMAGE, _LABEL = "image/encoded", "image/class/label"
_UNREAD = -2


def _find(listing: Listing, options: Options) -> list[str]:
    return list(filter(_NAME.search, listing.paths))


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    _example_type(), _checksum(b"")  # a missing extra is reported once, not for each file
    indexes = {folder: _counts(listing, folder) for folder in set(map(folder_of, paths))}
    # A file that index.json names and the folder lacks fails by name.
    named = (join_path(folder, name) for folder, counts in indexes.items() for name in counts)
    more = filter(listing.would_hold, named)
    chosen, splits = choose_files(listing, merge_sorted(paths, more), options)
    inputs = {path: _Records(File(listing.root / path), path, options) for path in chosen}
    groups = [chosen, *by_split(chosen).values()]
    is_labelled = any(_has_labels([inputs[path] for path in group]) for group in groups)
    if options.label_key and not is_labelled:
        raise Ambiguous(f"{listing.source}: has no {options.label_key}. Check `label_key`.")
    for path, records in inputs.items():
        records.is_labelled = is_labelled
        records.declared = indexes.get(folder_of(path), {}).get(name_of(path))
    return Dataset(
        listing.source,
        InputTable(list(inputs.values())),
        is_encoded=True,
        label_columns=CLASS_COLUMN if is_labelled else {},
        splits=splits,
    )


def _has_labels(inputs: list["_Records"]) -> bool:
    for records in inputs:
        try:
            with records.file.pinned():
                if records.starts_with_a_label():
                    return True
            if not records.options.label_key:
                break
        except Ambiguous:
            raise
        except PylatentError:  # it fails when it is read
            continue
    return False


def _counts(listing: Listing, folder: str) -> dict[str, int]:
    if listing.excludes(path := join_path(folder, "index.json")):
        return {}
    file = listing.root / path
    try:
        counts = json.loads(file.read_bytes()).get("record_counts", {}) if file.is_file() else {}
        if not all(type(count) is int and count >= 0 for count in counts.values()):
            raise ValueError("a count is no whole number")
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise PylatentError(f"{file}: cannot be read ({cause(error)}). Remove it.") from error
    listing.mark_ignored(METADATA, [path] if counts else [])
    return {name: count for name, count in counts.items() if "/" not in name}


@cache
def _crc32c() -> Any:
    return import_extra("google_crc32c", "tfrecords").value


def _checksum(data: bytes) -> int:
    crc: int = _crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


@cache
def _example_type() -> Any:
    """Return the part of tf.train.Example that holds bytes and integers."""
    descriptors, pools, factory = (
        import_extra(f"google.protobuf.{name}", "tfrecords")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    # For each message its fields: name, number, whether repeated, and type.
    messages = {
        "Example": [("features", 1, False, "Features")],
        "Features": [("entries", 1, True, "Entry")],
        "Entry": [("key", 1, False, "string"), ("feature", 2, False, "Feature")],
        "Feature": [("strings", 1, False, "Strings"), ("integers", 3, False, "Integers")],
        "Strings": [("values", 1, True, "bytes")],
        "Integers": [("values", 1, True, "int64")],
    }
    schema = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in messages.items():
        added = schema.message_type.add(name=message)
        for name, number, repeated, kind in fields:
            typed = (
                {"type_name": f".{kind}"} if kind in messages else {"type": f"TYPE_{kind.upper()}"}
            )
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            added.field.add(name=name, number=number, label=label, **typed)
    pool = pools.DescriptorPool()
    pool.Add(schema)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _features(record: bytes) -> dict[str, Any]:
    payload, checksum = record[:-_CHECKSUM_BYTES], record[-_CHECKSUM_BYTES:]
    if _checksum(payload) != int.from_bytes(checksum, "little"):
        raise BadImage("fails its checksum. Restore the file.")
    try:
        example = _example_type().FromString(payload)
    except Exception as error:
        raise BadImage("is not a tf.train.Example. Write the file again.") from error
    return {entry.key: entry.feature for entry in example.features.entries}


class _Records(EncodedInput):
    turns_upright = False  # as TensorFlow decodes them
    is_labelled = False  # set for all inputs of a dataset alike
    declared: int | None = None  # by index.json

    @property
    def is_slow_to_count(self) -> bool:
        return self.declared is None and "extents" not in vars(self)

    @property
    def rows(self) -> int:
        if self.declared is not None and "extents" not in vars(self):
            with self.file.pinned():
                if self.declared <= self.file.path.stat().st_size:
                    return self.declared
        return len(self.extents)

    def find_extents(self) -> list[tuple[int, int]]:
        extents = list(self._scan())
        if not extents and self.declared is None:
            raise self.file.error("is empty. Restore it, or leave it out with `exclude`.")
        if self.declared not in (None, len(extents)):
            raise self.file.error(
                f"has {len(extents):,} records, but index.json says {self.declared:,}. "
                "Restore the file, or remove index.json."
            )
        return extents

    def starts_with_a_label(self) -> bool:
        with closing(self._scan()) as extents, open_decompressed(self.file.path) as stream:
            for offset, size in extents:
                stream.seek(offset)
                with suppress(BadImage):
                    features = _features(stream.read(size))
                    break
            else:
                raise ValueError("it holds no valid record")
        if (key := self.options.key or _IMAGE) not in features:
            raise Ambiguous(
                f"{self.file}: has no {key!r}, but {', '.join(sorted(features)[:12])}. "
                "Name the images with `key`, and any labels with `label_key`."
            )
        if self.options.label_key:
            return self.options.label_key in features
        return key == _IMAGE or _LABEL in features  # ImageNet's may lack one here and there

    def image_reader(self, stream: IO[bytes]) -> Callable[[int], bytes]:
        read_record = super().image_reader(stream)
        return lambda row: self._parse(row, read_record(row))

    def _parse(self, row: int, data: bytes) -> bytes:
        """Return a record's image, and remember its label."""
        self._known_labels[row] = -1
        features, key = _features(data), self.options.key or _IMAGE
        label = features.get(self.options.label_key or _LABEL)
        if label and len(values := label.integers.values) == 1 and values[0] >= 0:
            if not self.options.label_key and values[0] == 0:
                self._known_labels[row] = _UNREAD
                raise self.file.error(
                    "has the label 0, but ImageNet's count from 1. "
                    f"To keep the labels as they are, say `label_key={_LABEL!r}`."
                )
            self._known_labels[row] = values[0] - (not self.options.label_key)
        if key not in features or len(features[key].strings.values) != 1:
            raise BadImage(f"has no single image under {key}. Write the file again.")
        image: bytes = features[key].strings.values[0]
        return image

    def columns(self, rows: Int64s) -> Arrays:
        """Return the labels. Only the records that have not been read yet are read for them."""
        if not self.is_labelled:
            return {}
        if len(unread := rows[self._known_labels[rows] == _UNREAD]):
            with self.file.pinned(), open_decompressed(self.file.path) as stream:
                read = self.image_reader(stream)
                for row in unread.tolist():
                    with suppress(BadImage):
                        read(row)
        return {"labels": self._known_labels[rows]}

    @property
    def _known_labels(self) -> Int64s:
        if "_labels" not in vars(self):  # threads may race here, and must end with one array
            vars(self).setdefault("_labels", np.full(len(self.extents), _UNREAD))
        labels: Int64s = vars(self)["_labels"]
        return labels

    def _scan(self) -> Generator[tuple[int, int], None, None]:
        """Yield the extent of each payload with its checksum, without reading it."""
        with open_decompressed(self.file.path) as stream:
            while header := stream.read(_HEADER.size):
                length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
                if _checksum(header[:8]) != checksum:
                    raise ValueError("a record's length fails its checksum")
                offset, size = stream.tell(), length + _CHECKSUM_BYTES
                stream.seek(offset + size - 1)
                if not stream.read(1):
                    raise ValueError("it is cut short")
                yield offset, size


TFRECORDS = Format(
    "tfrecords", "TFRecords", _find, _open, ("key", "label_key", "pixel_range"), is_distinct=True
)
