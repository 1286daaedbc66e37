"""The part that read-only streams of a known size share."""

import io


class SizedStream(io.RawIOBase):
    """A seekable stream of `size` bytes. A subclass's `readinto` reads at `_position`."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position
