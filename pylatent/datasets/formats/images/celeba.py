"""CelebA's lists of partitions, identities and attributes, as published or as CSV."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import getitem, not_
from typing import TypeVar

from ....common.accounting import METADATA
from ....errors import PylatentError, cause
from ....images.signatures import SUFFIXES
from ....io.remote import AnyPath
from ...listing.files import Listing, name_of

T = TypeVar("T")

_PARTITIONS: dict[int | None, str] = {0: "train", 1: "val", 2: "test"}
_IDENTITIES = range(1, 2**32)
_PARTITION_HEADERS = ("partition", "split")
_IDENTITY_HEADERS = ("identity", "person", "celeb", "label")
_SIGNS: dict[int | None, int] = {1: 1, -1: 0}
_SIGNS_OR_BITS = _SIGNS | {0: 0}
_IMAGE_NAME = re.compile(r".+\.(jpe?g|png|webp|avif|bmp|tiff?)", re.IGNORECASE)
_IMAGE_HEADER = re.compile(r"(image|img|file|path|name).*|id", re.IGNORECASE)
# The names that pandas gives an index column.
_INDEX_HEADER = re.compile(r"|index|level_0|unnamed: [\d.]+", re.IGNORECASE)
# In 2.000 the point may separate thousands.
_NUMBER = re.compile(r"[-+]?\d+(?!\.\d{3}$)(\.\d+)?(e[-+]?\d\d?)?", re.IGNORECASE)
_ROWS_SAMPLED = 1000


@dataclass
class CelebA:
    """The lists' contents, by image stem: they say .jpg for the PNG edition too."""

    partitions: dict[str, str] = field(default_factory=dict)
    identities: dict[str, int] = field(default_factory=dict)  # counted from 0
    attribute_names: list[str] = field(default_factory=list)
    attributes: dict[str, bytes] = field(default_factory=dict)  # int8, 0 or 1
    names: dict[str, str] = field(default_factory=dict)  # as listed


def stem_of(path: str) -> str:
    """Return an image's name without its suffix, which a tar's keys lack already."""
    name = name_of(path)
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def read_lines(file: AnyPath) -> Iterator[tuple[int, str]]:
    """Return the non-empty lines of a text file, stripped, with their numbers."""
    try:
        is_regular = file.is_file() or not file.exists()
        data = file.read_bytes() if is_regular else b""
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PylatentError(f"{file}: cannot be read ({cause(error)}). Restore it.") from error
    if not is_regular:
        raise PylatentError(f"{file}: is not a regular file. Move it out of the source.")
    return ((n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip())


def find_celeba(listing: Listing) -> CelebA:
    """Read CelebA's lists, in the source or beside its folder of images. There may be none."""
    names = (name + suffix for name in _READERS for suffix in (".txt", ".csv"))
    files = {listing.root / path: [path] for path in listing.with_suffix(*names)}
    if listing.source.is_dir() and (folder := listing.source.absolute()).name.startswith("img_"):
        beside = sorted([*folder.parent.glob("*.txt"), *folder.parent.glob("*.csv")], key=str)
        files |= {file: [] for file in beside if not listing.excludes(file.name)}
    chosen: list[AnyPath] = []
    for name in _READERS:
        chosen += [file for file in files if file.stem.lower() == name][:1]
    listing.mark_ignored(METADATA, (path for file in chosen for path in files[file]))
    return read_celeba(chosen)


def read_celeba(files: Sequence[AnyPath]) -> CelebA:
    """Read the files that are named as CelebA's lists. Two copies of one must agree."""
    celeba = CelebA()
    for file in files:
        if (name := file.stem.lower()) in _READERS:
            _READERS[name](celeba, _Table(file))
    return celeba


class _Table:
    """A list's rows, and its header: the line above the first that names an image."""

    def __init__(self, file: AnyPath) -> None:
        self.file = file
        lines = [(number, line) for number, line in read_lines(file) if line.strip(',;" \t')]
        for first, (_, line) in enumerate(lines):  # noqa: B007
            self._delimiter = max(",;\t", key=line.count) if re.search("[,;\t]", line) else ""
            cells = self._split(line)
            images = [n for n, cell in enumerate(cells) if _IMAGE_NAME.fullmatch(cell)]
            if images:
                break
        else:
            raise PylatentError(
                f"{file}: lists no images. Restore it, or move it out of the source."
            )
        self._lines, self._image_column = lines[first:], images[0]
        # The published attributes start with the number of rows.
        above = [(number, line) for number, line in lines[:first] if not line.isdigit()]
        self.header = self._header(*above[-1], len(cells)) if above else []
        self._width = max(len(self.header), len(cells))
        # Values are in the columns that are neither the image's name nor an index.
        is_index = map(_INDEX_HEADER.fullmatch, self.header) if self.header else map(not_, cells)
        self.columns = [n for n, skip in enumerate(is_index) if not skip and n != images[0]]

    def _split(self, line: str) -> list[str]:
        if not self._delimiter:
            return line.replace('"', " ").split()
        try:
            cells = next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True))
        except csv.Error:
            cells = [line]
        return list(map(str.strip, cells))

    def _header(self, number: int, line: str, width: int) -> list[str]:
        """Return a name for each column, or none if the line is only a title."""
        names, column = self._split(line), self._image_column
        if names == ["0", "1"] or (width == 2 and len(names) > 2 and not self._delimiter):
            return []  # pandas' names for unnamed columns, or a title
        if any(map(_NUMBER.fullmatch, names[1:])):
            raise self._bad_line(number, line, "its values")
        names_image = column < len(names) and _IMAGE_HEADER.fullmatch(names[column])
        if not (names_image or (len(names) == width and (self._delimiter or width == 2))):
            names.insert(0, "")  # the published header leaves out the first column
        # Between spaces no cell can be empty, so a header of another length would be misaligned.
        if not self._delimiter and len(names) != width:
            raise self._bad_line(*self._lines[0], "one value for each name in the header")
        return names + [""] * (width - len(names))

    def _bad_line(self, number: int, line: str, expected: str) -> PylatentError:
        return PylatentError(
            f"{self.file}: line {number} ({line[:40]!r}) is not an image's name with {expected}. "
            "Correct it, or restore the file."
        )

    def find_column(self, words: Sequence[str]) -> int:
        """Return the only column of values, or else the one whose header has one of `words`."""
        if len(self.columns) == 1:
            return self.columns[0]
        for word in words if self.header else ():
            columns = [n for n in self.columns if word in self.header[n].lower()]
            columns = [n for n in columns if self.header[n].lower() == word] or columns
            if len(columns) == 1:
                return columns[0]
        raise PylatentError(
            f"{self.file}: does not show which column is the {words[0]}. "
            f"Give it a header in which one column is named {words[0]}."
        )

    def sample(self) -> list[list[str]]:
        """Return the first cells of each column."""
        rows = [self._cells(line) for _, line in self._lines[:_ROWS_SAMPLED]]
        return [[row[column] for row in rows] for column in range(self._width)]

    def _cells(self, line: str) -> list[str]:
        cells = self._split(line)
        return cells + [""] * (self._width - len(cells))

    def fill(
        self,
        values: dict[str, T],
        names: dict[str, str],
        parse: Callable[[list[str]], T],
        expected: str,
    ) -> None:
        """Add each row's value and file name under the image's stem."""
        for number, line in self._lines:
            cells = self._cells(line)
            name = cells[self._image_column]
            try:
                if any(cells[self._width :]) or not _IMAGE_NAME.fullmatch(name):
                    raise ValueError
                value = parse(cells)
            except (KeyError, ValueError):
                raise self._bad_line(number, line, expected) from None
            stem = stem_of(name.replace("\\", "/"))
            if values.setdefault(stem, value) != value:
                raise PylatentError(
                    f"{self.file}: line {number} lists {name} again, with another value than an "
                    "earlier line or another copy of the list. Keep only the right one."
                )
            names.setdefault(stem, name)


@lru_cache(1024)
def _integer(cell: str) -> int | None:
    """Return the whole number in a cell, which pandas and NumPy may write as a float."""
    return int(float(cell)) if _NUMBER.fullmatch(cell) and float(cell).is_integer() else None


def _add_partitions(celeba: CelebA, table: _Table) -> None:
    column = table.find_column(_PARTITION_HEADERS)

    def parse(cells: list[str]) -> str:
        return _PARTITIONS[_integer(cells[column])]

    table.fill(celeba.partitions, celeba.names, parse, "0, 1 or 2")


def _add_identities(celeba: CelebA, table: _Table) -> None:
    column = table.find_column(_IDENTITY_HEADERS)

    def parse(cells: list[str]) -> int:
        return _IDENTITIES.index(_integer(cells[column]) or 0)

    table.fill(celeba.identities, celeba.names, parse, "an identity counted from 1")


def _add_attributes(celeba: CelebA, table: _Table) -> None:
    """Read the columns that hold 1 and -1, or 1 and 0. Any other is not an attribute."""
    found: dict[str, tuple[int, dict[int | None, int]]] = {}  # by name: the column and its coding
    sample, names = table.sample(), []
    for column in table.columns if table.header else ():
        name, numbers = table.header[column], list(map(_integer, sample[column]))
        # A loose test, so that an attribute with misspelled values fails and is not skipped.
        is_binary = 2 * sum(number in _SIGNS_OR_BITS for number in numbers) >= len(numbers) or (
            1 in numbers and len(set(sample[column])) == 2
        )
        if is_binary and name.lower() not in (*_PARTITION_HEADERS, "identity"):
            found[name.lower()] = column, _SIGNS if -1 in numbers else _SIGNS_OR_BITS
            names.append(name)
    if not names or len(found) < len(names):
        raise PylatentError(
            f"{table.file}: needs a header that names each attribute once, above columns of 1 and "
            "-1. Restore the file."
        )
    celeba.attribute_names = celeba.attribute_names or names
    wanted = [name.lower() for name in celeba.attribute_names]
    if set(wanted) != set(found):
        raise PylatentError(
            f"{table.file}: has other attributes than another copy of the list. Keep only one."
        )
    columns, codes = zip(*(found[name] for name in wanted), strict=True)

    def parse(cells: list[str]) -> bytes:
        return bytes(map(getitem, codes, map(_integer, map(cells.__getitem__, columns))))

    table.fill(celeba.attributes, celeba.names, parse, "1 or -1 for each attribute")


_READERS = {
    "list_eval_partition": _add_partitions,
    "list_attr_celeba": _add_attributes,
    "identity_celeba": _add_identities,
}
