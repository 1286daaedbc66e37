"""Reading the rows of `metadata.csv`, `.jsonl` and `.parquet`, one at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from .....errors import Ambiguous, cause, import_extra
from .....io.archives import damage_message
from .....io.compression import first_bytes
from .....io.text import open_text
from ....columns import CAPTION_NAMES
from .records import MAX_BYTES

Rows = Iterator[tuple[str, dict[str, Any]]]  # each with its place, such as "line 7"

_FILE_NAME = re.compile(r"(.+_)?file[_ ]?name", re.IGNORECASE)
_TITLE_LINES = 20
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
# An exponent needs its sign, as programs write it, since 12e34 may be a code.
_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.([0-9]+))?([eE][-+][0-9]{1,2})?")
_NOT_FINITE = frozenset({"nan", "NaN", "inf", "-inf"})
_BOOLEANS = {"true": True, "false": False}


def name_columns(names: Iterable[str]) -> list[str]:
    """Return the columns that name images: `file_name`, or else each `*_file_name`."""
    matches = [match for name in names if (match := _FILE_NAME.fullmatch(name))]
    return sorted((x[0] for x in matches if not x[1]), key="file_name".__ne__)[:1] or [
        match[0] for match in matches
    ]


def read_table(name: str, stream: IO[bytes]) -> Rows:
    """Yield a table's rows, or none if it names no images. Raise Ambiguous if one is bad."""
    try:
        yield from READERS[name.lower()](stream)
    except UnicodeError as error:
        raise Ambiguous(f"is not readable text ({cause(error)}). Save it as UTF-8.") from None


def _lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, MAX_BYTES + 1), ""), 1):
        if len(line) > MAX_BYTES:
            raise Ambiguous(f"line {number} is over the limit of 16 MiB. Shorten it.")
        yield line


def _read_jsonl(stream: IO[bytes]) -> Rows:
    with open_text(stream) as text:
        for number, line in enumerate(_lines(text), 1):
            if not line.strip():
                continue
            try:
                if not isinstance(row := json.loads(line.lstrip("\ufeff"), strict=False), dict):
                    raise ValueError("it is another kind of value")
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", cause(error))
                raise Ambiguous(
                    f"line {number} is not a JSON object ({problem}). Put one on each line."
                ) from None
            yield f"line {number}", row


def _read_parquet(stream: IO[bytes]) -> Rows:
    if not first_bytes(stream):
        return
    pyarrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        table = parquet.ParquetFile(stream, buffer_size=1 << 20)
        if name_columns(table.schema_arrow.names):
            texts = (json.dumps(x.to_pylist(), default=_as_json) for x in table.iter_batches(1024))
            rows = chain.from_iterable(map(json.loads, texts))
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise Ambiguous(damage_message(error)) from None


def _as_json(value: Any) -> str:
    """Parquet also has bytes, times and decimals."""
    return value.hex() if isinstance(value, bytes) else str(value)


def _read_csv(stream: IO[bytes]) -> Rows:
    """Read it twice, since all of a column's cells decide its type."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    with open_text(stream) as text:
        if not (header := _find_header(text)):
            return
        skipped, delimiter, names = header
        as_text = {*name_columns(names), *(x for x in names if x.lower() in CAPTION_NAMES)}
        types = {name: _CellType(delimiter) for name in names if name not in as_text}
        for _, row in _csv_rows(text, *header) if types else ():
            for name, cell_type in types.items():
                cell_type.add(row[name])
        parsers = {name: cell_type.parser() for name, cell_type in types.items()}
        for place, row in _csv_rows(text, skipped, delimiter, names):
            typed = {
                name: parse(row[name]) if row[name] else None for name, parse in parsers.items()
            }
            yield place, row | typed


def _find_header(text: IO[str]) -> tuple[int, str, list[str]] | None:
    """Return the number of the line that has `file_name`, the delimiter, and distinct names."""
    for number, line in enumerate(islice(_lines(text), _TITLE_LINES), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            cells = [cell.strip() for cell in cells]
            if any(not re.search("[,;\t|]", name) for name in name_columns(cells)):
                names = list[str]()
                for position, cell in enumerate(cells, 1):
                    names.append(f"{cell}_{position}" if cell in names else cell)
                return number, delimiter, [x or f"column_{n}" for n, x in enumerate(names, 1)]
    return None


def _csv_rows(text: IO[str], skipped: int, delimiter: str, names: list[str]) -> Rows:
    lines = islice(_lines(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    remedy = "Put quotes around a cell that holds the delimiter or a quote, and double its quotes."
    place = f"line {skipped + 1}"
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                raise Ambiguous(f"{place} has more cells than the header. {remedy}")
            if any(cells) and cells != names:  # tables that were joined repeat the header
                yield place, dict(zip(names, cells + [""] * len(names), strict=False))
            place = f"line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise Ambiguous(f"{place} is not valid CSV ({cause(error)}). {remedy}") from None


class _CellType:
    """Whether a column's cells are all booleans, or all numbers as a program writes them."""

    def __init__(self, delimiter: str) -> None:
        self._point = "," if delimiter == ";" else "."  # as spreadsheets pair them
        self._are_booleans = self._are_numbers = True
        self._decimals, self._is_padded = set[int](), False

    def add(self, cell: str) -> None:
        if not cell or not (self._are_booleans or self._are_numbers):
            return
        self._are_booleans &= cell.lower() in _BOOLEANS
        if cell in _NOT_FINITE:
            return
        if not (match := len(cell) < 40 and _DECIMAL.fullmatch(cell.replace(self._point, "."))):
            self._are_numbers = False
        elif (decimals := match[1] or "") or not match[2]:
            self._decimals.add(len(decimals))
            self._is_padded |= len(decimals) > 1 and decimals.endswith("0") and not match[2]

    def parser(self) -> Callable[[str], Any]:
        if self._are_booleans:
            return lambda cell: _BOOLEANS[cell.lower()]
        # 1.10 beside 1.9 is a version, and beside 1.25 a number.
        # 1.200 beside 7 may be over a thousand.
        if not self._are_numbers or (self._is_padded and len(self._decimals) > 1):
            return str
        return lambda x: int(x) if _INTEGER.fullmatch(x) else float(x.replace(self._point, "."))


READERS: dict[str, Callable[[IO[bytes]], Rows]] = {
    "metadata.csv": _read_csv,
    "metadata.tsv": _read_csv,
    "metadata.jsonl": _read_jsonl,
    "metadata.parquet": _read_parquet,
}
