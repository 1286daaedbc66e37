"""The null counts in a Parquet file's footer, which is written in Thrift's compact protocol.

pyarrow offers them too, but aborts the process if a column's entry is damaged.
"""

import io
from typing import IO, Any

# Thrift's types, and the numbers of the fields that lead to a null count.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_ROW_GROUPS, _COLUMNS, _METADATA, _STATISTICS, _NULL_COUNT = 4, 1, 3, 12, 3
_TAIL_BYTES = 8  # the footer's length, and the magic number


def null_counts(stream: IO[bytes]) -> list[list[int | None]]:
    """Return the nulls of each leaf column in each row group, or None where it does not say."""
    stream.seek(-_TAIL_BYTES, io.SEEK_END)
    length = int.from_bytes(stream.read(4), "little")
    stream.seek(-_TAIL_BYTES - length, io.SEEK_END)
    footer = _value(io.BytesIO(stream.read(length)), _STRUCT)
    return [
        [x.get(_METADATA, {}).get(_STATISTICS, {}).get(_NULL_COUNT) for x in group[_COLUMNS]]
        for group in footer[_ROW_GROUPS]
    ]


def _varint(data: IO[bytes]) -> int:
    number = shift = 0
    while (byte := data.read(1)[0]) > 127:
        number, shift = number | (byte & 127) << shift, shift + 7
    return number | byte << shift


def _value(data: IO[bytes], kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        return (number := _varint(data)) >> 1 ^ -(number & 1)
    if kind in (_LIST, _SET):
        count, inner = divmod(data.read(1)[0], 16)
        return [_value(data, inner) for _ in range(_varint(data) if count == 15 else count)]
    if kind == _STRUCT:
        fields, field = {}, 0
        while header := data.read(1)[0]:
            step, inner = divmod(header, 16)
            field = field + step if step else _value(data, _I16)
            fields[field] = inner == _TRUE if inner in (_TRUE, _FALSE) else _value(data, inner)
        return fields
    if kind in (_TRUE, _FALSE, _BYTE):
        return data.read(1)[0]
    if kind in (_DOUBLE, _BINARY):
        return data.read(8 if kind == _DOUBLE else _varint(data))
    raise ValueError(f"its footer has a value of the unexpected type {kind}")
