"""Reading text files as editors and spreadsheets save them."""

import codecs
import io
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO

_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
# Almost any bytes are valid cp1252. These are from another alphabet's code page, or from UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x83\x8d\x8f\x90\x9d]|\xc3[\x80-\xbf]|\xe2\x80")
_BLOCK_BYTES = 1 << 20


def decoded(data: bytes) -> str:
    """Return a file's text, with each line's end as a newline."""
    return data.decode(_encoding(lambda: [data])).replace("\r\n", "\n").replace("\r", "\n")


def open_text(stream: IO[bytes]) -> IO[str]:
    """Do as `decoded` does, for a file that is too large to hold. It is read through first."""

    def blocks() -> Iterable[bytes]:
        stream.seek(0)
        return iter(partial(stream.read, _BLOCK_BYTES), b"")

    encoding = _encoding(blocks)
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding)


def _encoding(blocks: Callable[[], Iterable[bytes]]) -> str:
    """Return UTF-8, UTF-16 or cp1252. Raise UnicodeError if the bytes are none of them."""
    decoder, is_utf8, is_western = codecs.getincrementaldecoder("utf-8")(), True, True
    for number, block in enumerate(blocks()):
        if not number and block.startswith(_UTF16_MARKS):
            return "utf-16"
        if b"\0" in block:
            raise UnicodeError("it has zero bytes")
        if not block.isascii() or decoder.getstate()[0]:
            is_western = is_western and not _NOT_WESTERN.search(block)
            try:
                decoder.decode(block)
            except UnicodeError:
                is_utf8 = False
    if is_utf8 and not decoder.getstate()[0]:
        return "utf-8-sig"
    if not is_western:
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252")
    return "cp1252"
