"""Reading JPEGs, and rejecting those that lack part of their pixel data.

When libjpeg meets a marker too early, it fills in the rest and gives a warning that Pillow hides.
When it merely runs out of input, it waits for more. So the marker that ends a scan is held back
until the decoder has shown that it needs no more data. That takes no second pass over the image.
"""

import io
import math
import re
from contextlib import closing
from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from . import pillow
from .bitmap import BadImage, Bitmap, check_size

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]..", re.DOTALL)  # a marker and a length
_RESTART = re.compile(rb"(\xff[\xd0-\xd7])")
_END_OF_IMAGE, _START_OF_SCAN, _RESTART_INTERVAL = 0xD9, 0xDA, 0xDD
_ARITHMETIC_FRAMES = frozenset({0xC9, 0xCA, 0xCB})
_END = b"\xff\xd9"

# libjpeg fills a 64-bit buffer, so it asks for this many bytes beyond those that it uses.
_READ_AHEAD = 8
_PADDING = bytes(2 * _READ_AHEAD)
# A run this long is padding, data that was lost, or the valid code of a flat area.
_ZEROS = bytes(32)
_SECTOR_OF_ZEROS = bytes(512)  # arithmetic coding packs even a flat image into far fewer
# No valid code. libjpeg takes it for more of the same colour, as valid zeros also mean.
_ONES = b"\xff\x00"
_MIXED_BITS = b"\xb6"
_MAX_MCU_BYTES = 4096
_MAX_SCANS = 1000  # each is a pass over the image, and may take only a few bytes

TRUNCATED = "its pixel data is truncated"
_ZEROED = "part of its pixel data is overwritten by zeros"


def read(data: bytes) -> Bitmap:
    """Decode a JPEG. Raise OSError if part of its pixel data is missing or zeroed."""
    image = _open(data)
    scans, is_arithmetic = _find_scans(image, data)
    end = scans[-1][1]
    has_end_marker = end < len(data)
    with closing(_Decoder(image)) as decoder:
        if is_arithmetic:  # that decoder cannot wait for input, so less can be checked
            if not has_end_marker:
                raise OSError(TRUNCATED)
            if data.find(_SECTOR_OF_ZEROS, scans[0][0], end) >= 0:
                raise OSError(_ZEROED)
            decoder.queue(data[:end])
        else:
            _feed_scans(decoder, data, scans)
        decoder.finish()
    if not has_end_marker:
        _check_last_bytes(image, data.rstrip(b"\xff"))
    return pillow.as_bitmap(image)


def _open(data: bytes) -> JpegImageFile:
    """Parse the header. `Image.open` is slower, and would also parse an MPO's other images."""
    image = JpegImageFile(io.BytesIO(data))
    check_size(*image.size)
    return image


def _find_scans(image: Any, data: bytes) -> tuple[list[tuple[int, int]], bool]:
    """Return where each scan's coded data starts and stops, and whether the coding is arithmetic.

    Raise OSError if the first image of the file lacks a scan or a restart marker.
    """
    scans, position, interval, is_arithmetic = [], 2, 0, False
    is_progressive, missing_coefficients = "progressive" in image.info, 64 * image.layers
    while missing_coefficients > 0:
        if not (segment := _SEGMENT.search(data, position)):
            raise OSError(TRUNCATED)
        start = segment.end()
        code, position = data[start - 3], start + (data[start - 2] << 8) + data[start - 1] - 2
        if code == _END_OF_IMAGE or position > len(data):
            raise OSError(TRUNCATED)
        if code == _START_OF_SCAN:
            components = data[start + 1 : position - 3 : 2]
            first, last, precision = data[position - 3 : position]
            if not is_progressive:
                missing_coefficients -= 64 * len(components)
            elif precision & 15 == 0:  # the scan goes down to the lowest bit
                missing_coefficients -= (last - first + 1) * len(components)
            stop, restarts = _end_of_scan(data, position, has_restarts=interval > 0)
            if interval and (restarts + 1) * interval < _mcu_count(image, components):
                raise OSError(TRUNCATED)
            scans.append((position, stop))
            if len(scans) > _MAX_SCANS:
                raise BadImage(f"is over the limit of {_MAX_SCANS:,} scans. Save it again.")
            position = stop
        elif code == _RESTART_INTERVAL:
            interval = int.from_bytes(data[start:position])
        elif code in _ARITHMETIC_FRAMES:
            is_arithmetic = True
    return scans, is_arithmetic


def _end_of_scan(data: bytes, start: int, has_restarts: bool) -> tuple[int, int]:
    """Return where the coded data stops, and the number of restart markers in it."""
    restarts = 0
    for marker in _MARKER.finditer(data, start):
        if not (has_restarts and 0xD0 <= marker[0][1] <= 0xD7):
            return marker.start(), restarts
        restarts += 1
    return len(data), restarts


def _mcu_count(image: Any, components: bytes) -> int:
    """Count the minimum coded units of a scan. For a single component, those are its blocks."""
    sampling = {name: (across, down) for name, across, down, _ in image.layer}
    largest = [max(layer[axis] for layer in image.layer) for axis in (1, 2)]
    factors = sampling[components[0]] if len(components) == 1 else (1, 1)
    sides = zip(image.size, factors, largest, strict=True)
    return math.prod(math.ceil(side * factor / (8 * maximum)) for side, factor, maximum in sides)


class _Decoder:
    """Pillow's JPEG decoder, fed a chunk at a time."""

    def __init__(self, image: Any) -> None:
        image.load_prepare()
        self._decoder = pillow.new_decoder(image, image.tile.pop())
        self._pending = b""
        self._is_done = False

    def close(self) -> None:
        self._decoder.cleanup()

    def queue(self, data: bytes) -> None:
        self._pending += data

    def feed(self, data: bytes) -> int:
        """Decode as far as possible, and return the number of bytes that are left unread."""
        if self._is_done:
            return 0
        self._pending += data
        consumed, status = self._decoder.decode(self._pending)
        if status < 0:
            raise OSError("broken data stream")
        self._is_done = consumed < 0
        self._pending = b"" if self._is_done else self._pending[consumed:]
        return len(self._pending)

    def ends_within(self, data: bytes) -> bool:
        """Feed coded data, and return whether the decoder did without its last two bytes.

        A decoder that is looking for the next marker swallows every byte but a last 0xFF. One that
        wants coded data takes none until it can have six.
        """
        unread = self.feed(data[:-2])
        return self._is_done or (self.feed(data[-2:]) <= 1 and unread <= 1)

    def finish(self) -> None:
        self.feed(_END)
        if not self._is_done:
            raise OSError(TRUNCATED)


def _feed_scans(decoder: _Decoder, data: bytes, scans: list[tuple[int, int]]) -> None:
    """Feed all scans, checking the end of the last and every stretch that has a run of zeros."""
    fed = 0
    for start, stop in scans:
        if data.find(_ZEROS, start, stop) >= 0:
            decoder.queue(data[fed:start])
            *earlier, last = _RESTART.split(data[start:stop])
            for chunk in earlier:
                if _ZEROS in chunk:
                    _feed_with_zeros(decoder, chunk)
                else:
                    decoder.feed(chunk)
            _feed_with_zeros(decoder, last)
            fed = stop
    if fed < stop and not decoder.ends_within(data[fed:stop].rstrip(b"\xff") + _PADDING):
        raise OSError(TRUNCATED)


def _feed_with_zeros(decoder: _Decoder, coded: bytes) -> None:
    """Feed the data between two markers. Raise OSError unless it ends where valid data could.

    That is before its first run of zeros, before the zeros that it ends in, or at its very end.
    Zeros in place of lost data stand for another number of blocks, so the end falls elsewhere.
    """
    coded = coded.rstrip(b"\xff")
    padded, fed = coded + _PADDING, 0

    def ends_by(position: int) -> bool:
        nonlocal fed
        start, fed = fed, max(fed, position) + 2
        return decoder.ends_within(padded[start:fed])

    if (first_run := coded.find(_ZEROS)) >= 0:
        last_run = len(coded.rstrip(b"\0"))
        for start, stop in (first_run, last_run), (last_run, len(coded)):
            if stop - start >= len(_ZEROS):
                if ends_by(start + 2 * _READ_AHEAD):  # valid data may end in a few zeros
                    return
                if ends_by(stop - _READ_AHEAD):
                    raise OSError(_ZEROED)
    if not ends_by(len(coded) + _READ_AHEAD):
        raise OSError(TRUNCATED if first_run < 0 else _ZEROED)


def _check_last_bytes(image: Image.Image, data: bytes) -> None:
    """Raise OSError if a file without an end marker needed the padding, or zeros in place of data.

    A few missing bytes hide in the read-ahead, but show when other bytes are put in their place.
    """
    pixels = image.tobytes()

    def matters_from(position: int, filler: bytes) -> bool:
        # A flat block takes two bits as zeros, and up to 34 as filler.
        replaced = min(len(data) - position, image.width * image.height // 64)
        other = _open(data)
        with closing(_Decoder(other)) as decoder:
            decoder.queue(data[:position] + filler * (_MAX_MCU_BYTES + 17 * replaced))
            decoder.finish()
        return other.tobytes() != pixels

    end, zeros = len(data), len(data.rstrip(b"\0"))
    if matters_from(end, _MIXED_BITS) or matters_from(zeros, _ONES):
        raise OSError(TRUNCATED)
    # Final zeros that are data are needed up to the last one. A long run is already checked.
    is_short_run = 0 < end - zeros < len(_ZEROS)
    if is_short_run and matters_from(zeros, _MIXED_BITS) and not matters_from(end - 1, _MIXED_BITS):
        raise OSError(_ZEROED)
