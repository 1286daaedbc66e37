"""Reading parts of a store's files in object storage, with many requests in flight."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from ...errors import PylatentError, cause
from ...io.locations import file_entry
from ...io.urls import Url
from ..files import damaged

T = TypeVar("T")
R = TypeVar("R")
Span = tuple[int, int]  # the bytes [start, stop) of a file
Held = list[tuple[int, bytes]]  # some bytes of a file, each with its offset

IN_FLIGHT = 32
# Receiving this many unwanted bytes takes far less time than another request.
_JOINED_BYTES = 64 << 10
_HEAD_BYTES = 4096  # the header of a shard of images fits
_MAX_HEAD_BYTES = 16 << 20
_SMALL_BYTES = 256 << 10
_PAGE_BYTES = 16 << 10
_KEPT_PAGES = 4096
_own = threading.local()  # on a thread of `concurrently`, `in_flight` is its share of requests


def concurrently(function: Callable[[T], R], items: Sequence[T], most: int = IN_FLIGHT) -> list[R]:
    """Map a function that makes requests. Calls within calls share the limit on those in flight.

    Its threads end with it, so a fork between two calls loses nothing.
    """
    share = getattr(_own, "in_flight", IN_FLIGHT)
    if (threads := min(share, most, len(items))) < 2:
        return [function(item) for item in items]
    start_with = _own, "in_flight", share // threads
    with ThreadPoolExecutor(threads, "pylatent-request", setattr, start_with) as pool:
        return list(pool.map(function, items))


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

    def attempt(fs: Any, path: str) -> bytes:
        try:
            return bytes(fs.cat_file(path, start=start, end=stop))
        except FileNotFoundError:
            raise
        except Exception:
            # Each service refuses a range past the end in its own way, and that is no outage.
            if fs.info(path)["size"] <= start:
                return b""
            raise

    try:
        if span is None:
            return url.read()
        start, stop = span
        return url.request(attempt)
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
