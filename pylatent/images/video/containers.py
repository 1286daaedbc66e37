"""Telling a video's container by its first bytes, and whether the file is whole.

FFmpeg takes most cuts for the end of the video, and passes over holes. But each container is made
of parts that state their own size: a cut leaves the last too short, and a hole breaks their chain.
"""

import os
import re
from collections.abc import Callable
from typing import IO, NamedTuple

from ...errors import Ambiguous

_FIRST_BOXES = b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot"
_EBML = b"\x1aE\xdf\xa3"
_SEGMENT_AND_CLUSTER = b"\x18S\x80g", b"\x1fC\xb6u"
_BLOCKS = b"\xa3", b"\xa0"
_HEAD_BYTES = 16


class _Part(NamedTuple):
    size: int | None  # None if it is not stated, as in a live recording
    is_needed: bool  # what some phones append may pass for a part, but not for one of these
    header: int = 0  # where the parts inside it start, if those hold frames


def demuxer_of(stream: IO[bytes], checks_all: bool) -> str:
    """Return FFmpeg's name for a whole file's container. None of these follows a playlist.

    `checks_all` follows the chain through every frame, which reads much of the file.
    """
    size, _, head = stream.seek(0, os.SEEK_END), stream.seek(0), stream.read(_HEAD_BYTES)
    part_at: Callable[[bytes], _Part | None]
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
    at = frames_end = 0
    while at < size and (part := part_at(head)):
        end = size if part.size is None else at + part.size
        if end > size and part.is_needed:
            raise ValueError(f"it is cut short, at {size:,} of at least {end:,} bytes")
        if part.header and checks_all:
            at, frames_end = at + part.header, max(frames_end, end)
        else:
            at = end
        stream.seek(min(at, size))
        head = stream.read(_HEAD_BYTES)
    if at + 1 < frames_end:  # an AVI file may end in a byte of padding
        raise ValueError(f"it is cut short or has a hole, at byte {at:,}")
    stream.seek(0)
    return name


def _box(head: bytes) -> _Part | None:
    """MP4 lists its frames, so a hole among them fails in the decoder."""
    size = int.from_bytes(head[:4])
    size = int.from_bytes(head[8:16]) if size == 1 else size
    return _Part(size, head[4:8] in (b"moov", b"mdat", b"moof")) if size else None


def _chunk(head: bytes) -> _Part | None:
    if not re.fullmatch(rb"[ -~]{4}", head[:4]):
        return None
    size = int.from_bytes(head[4:8], "little")
    if head[:4] == b"RIFF" or head[:4] + head[8:12] == b"LISTmovi":
        return _Part(None if size in (0, 2**32 - 1) else 8 + size, True, 12)
    return _Part(8 + size + size % 2, False)


def _element(head: bytes) -> _Part | None:
    at = 9 - head[0].bit_length()
    if at > 4 or not head[at : at + 1].strip(b"\0"):
        return None
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1
    size, header = int.from_bytes(head[at : at + width]) & unknown, at + width
    if head.startswith(_SEGMENT_AND_CLUSTER):
        return _Part(None if size == unknown else header + size, True, header)
    return _Part(header + size, head.startswith(_BLOCKS))
