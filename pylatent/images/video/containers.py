"""Telling a video's container by its first bytes, and whether the file was cut short.

FFmpeg takes most cuts for the end of the video. But each container is made of parts that state
their own size, and a cut leaves the last of them too short.
"""

import os
from collections.abc import Callable
from typing import IO, NamedTuple

from ...errors import Ambiguous

_FIRST_BOXES = b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot"
_EBML = b"\x1aE\xdf\xa3"
# A segment, a cluster, and the two kinds of block.
_ELEMENTS_WITH_FRAMES = b"\x18S\x80g", b"\x1fC\xb6u", b"\xa3", b"\xa0"
_HEAD_BYTES = 16


class _Part(NamedTuple):
    size: int  # 0 if it is not stated
    is_needed: bool  # what some phones append may pass for a part, but not for one of these


def demuxer_of(stream: IO[bytes]) -> str:
    """Return FFmpeg's name for a whole file's container. None of these follows a playlist."""
    size, _, head = stream.seek(0, os.SEEK_END), stream.seek(0), stream.read(_HEAD_BYTES)
    part_at: Callable[[bytes], _Part]
    if head[4:8] in _FIRST_BOXES:
        name, part_at = "mov", _box
    elif head.startswith(_EBML):
        name, part_at = "matroska", _element
    elif head.startswith(b"RIFF") and head[8:11] == b"AVI":
        name, part_at = "avi", _chunk
    else:
        raise Ambiguous(
            f"is {'not an mp4, mov, mkv, webm or avi file' if size else 'empty'}. Restore it, "
            "convert it with `ffmpeg -i FILE -c copy NEW.mp4`, or leave it out with `exclude`."
        )
    end = 0
    while end < size and (part := part_at(head)).size:
        if (end := end + part.size) > size and part.is_needed:
            raise ValueError(f"it is cut short, at {size:,} of at least {end:,} bytes")
        stream.seek(min(end, size))
        head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    return name


def _box(head: bytes) -> _Part:
    size = int.from_bytes(head[:4])
    size = int.from_bytes(head[8:16]) if size == 1 else size
    return _Part(size, head[4:8] in (b"moov", b"mdat", b"moof"))


def _chunk(head: bytes) -> _Part:
    size = int.from_bytes(head[4:8], "little")
    is_stated = head.startswith(b"RIFF") and size != 2**32 - 1  # or it was written to a pipe
    return _Part(8 + size if is_stated else 0, True)


def _element(head: bytes) -> _Part:
    """An element of unknown size, as a live recording has, is entered and not skipped."""
    at, is_needed = 9 - head[0].bit_length(), head.startswith(_ELEMENTS_WITH_FRAMES)
    if at > 4 or not head[at : at + 1].strip(b"\0"):
        return _Part(0, is_needed)
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[at : at + width]) & unknown
    return _Part(at + width + (0 if size == unknown else size), is_needed)
