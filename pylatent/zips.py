"""Reaching a zip member's bytes directly."""

import struct
from typing import IO

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def data_offset(file: IO[bytes], header_offset: int) -> int:
    file.seek(header_offset)
    lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return header_offset + _LOCAL_HEADER.size + sum(lengths)
