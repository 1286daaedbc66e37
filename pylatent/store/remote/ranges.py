"""Reading parts of a store's files in object storage, with many requests in flight."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Self

from ...errors import PylatentError, cause
from ...io.concurrency import concurrently
from ...io.locations import file_entry
from ...io.urls import Url
from ..files import damaged

Span = tuple[int, int]  # the bytes [start, stop) of a file
Held = list[tuple[int, bytes]]  # some bytes of a file, each with its offset

# Receiving this many unwanted bytes takes far less time than another request.
_JOINED_BYTES = 64 << 10
_HEAD_BYTES = 4096  # the header of a shard of images fits
_MAX_HEAD_BYTES = 16 << 20
_SMALL_BYTES = 256 << 10
_PAGE_BYTES = 16 << 10
_KEPT_PAGES = 4096


def joined(spans: Iterable[Span], gap: int) -> list[Span]:
    """Return the fewest spans that cover these, where up to `gap` bytes between two may be read."""
    covers: list[Span] = []
    for start, stop in sorted(spans):
        if covers and start <= covers[-1][1] + gap:
            covers[-1] = covers[-1][0], max(stop, covers[-1][1])
        elif start < stop:
            covers.append((start, stop))
    return covers


def download(url: Url, span: Span | None = None) -> bytes:
    """Return a store's file, or what it has of a span. A missing file is a PylatentError."""
    try:
        return url.read() if span is None else url.read_up_to(*span)
    except FileNotFoundError as error:
        raise damaged(url, cause(error)) from error


class RemoteFile:
    """A file that is named by its content, so that parts read at different times fit together."""

    def __init__(self, url: Url, held: Held, size: int | None = None) -> None:
        self.url, self.held, self.size = url, held, size

    @classmethod
    def open(cls, url: Url) -> Self:
        """Read the start of a safetensors file."""
        head = download(url, (0, wanted := _HEAD_BYTES))
        length = 8 + int.from_bytes(head[:8], "little")
        if len(head) == wanted < length < _MAX_HEAD_BYTES:
            # A long header lists episodes. Their pieces follow it, and take less room than it does.
            head += download(url, (len(head), wanted := 2 * length))
        return cls(url, [(0, head)], len(head) if len(head) < wanted else None)

    def whole(self) -> bytes:
        """Return all its bytes, as they are now."""
        return download(self.url) if self.size is None else self.held[0][1]

    def read(self, spans: Sequence[Span], gap: int = _JOINED_BYTES) -> list[memoryview]:
        """Return the bytes of each span."""
        found = [self._among_held(span) for span in spans]
        covers = joined((x for x, part in zip(spans, found, strict=True) if part is None), gap)
        parts = concurrently(self._fetch, covers)
        for at, (start, stop) in enumerate(spans):
            if found[at] is None:
                cover = bisect_right(covers, start, key=lambda span: span[0]) - 1
                offset = covers[cover][0]
                found[at] = memoryview(parts[cover])[start - offset : stop - offset]
        return [part for part in found if part is not None]

    def _among_held(self, span: Span) -> memoryview | None:
        start, stop = span
        for offset, data in self.held:
            if offset <= start and stop <= offset + len(data):
                return memoryview(data)[start - offset : stop - offset]
        return None if start < stop else memoryview(b"")

    def _fetch(self, span: Span) -> bytes:
        if len(data := download(self.url, span)) != span[1] - span[0]:
            raise damaged(self.url, "its size is not what its header says")
        return data


class PinnedFile(RemoteFile):
    """A file that may be replaced, after which reading it raises. It keeps the pages last read."""

    def __init__(self, url: Url) -> None:
        if not (entry := file_entry(url)):
            raise damaged(url, "there is no such file")
        super().__init__(url, [], entry.stamp.size)
        self._stamp = entry.stamp
        self._pages: dict[int, bytes] = {}
        if entry.stamp.size <= _SMALL_BYTES:
            self.held = [(0, download(url, (0, _SMALL_BYTES + 1)))]
            if len(self.held[0][1]) != self.size:
                raise self._replaced()

    def read(self, spans: Sequence[Span], gap: int = _JOINED_BYTES) -> list[memoryview]:
        """Return the bytes of each span."""
        if self.held:
            return super().read(spans)
        if sum(stop - start for start, stop in spans) > _KEPT_PAGES * _PAGE_BYTES // 4:
            return self._read_if_same(spans, gap)
        numbers = [range(start // _PAGE_BYTES, -(-stop // _PAGE_BYTES)) for start, stop in spans]
        pages = self._read_pages({number for some in numbers for number in some})
        parts = []
        for (start, stop), some in zip(spans, numbers, strict=True):
            offset, data = some.start * _PAGE_BYTES, b"".join([pages[number] for number in some])
            parts.append(memoryview(data)[start - offset : stop - offset])
        return parts

    def _read_pages(self, numbers: set[int]) -> dict[int, bytes]:
        kept = self._pages  # only ever added to, since other threads may be using it
        if missing := [number for number in numbers if number not in kept]:
            if len(kept) + len(missing) > _KEPT_PAGES:
                kept = self._pages = {
                    number: kept[number] for number in numbers.difference(missing)
                }
            spans = [
                (n * _PAGE_BYTES, min((n + 1) * _PAGE_BYTES, self._stamp.size)) for n in missing
            ]
            parts = self._read_if_same(spans, 2 * _PAGE_BYTES)
            kept.update(zip(missing, map(bytes, parts), strict=True))
        return kept

    def _read_if_same(self, spans: Sequence[Span], gap: int) -> list[memoryview]:
        """fsspec has no conditional read, so the ETag is compared afterwards."""
        try:
            parts = super().read(spans, gap)
        except PylatentError:  # it has gone, or is shorter
            raise self._replaced() from None
        if not (entry := file_entry(self.url)) or entry.stamp != self._stamp:
            raise self._replaced()
        return parts

    def _replaced(self) -> PylatentError:
        return PylatentError(f"{self.url}: has changed since it was opened. Open the store again.")
