"""The headers and pieces of remote shards, which a run needs several times but downloads once.

Only what has passed a checksum is kept, and a shard's name fixes its content, so nothing here goes
out of date. It is kept in a temporary file, since it takes about 100 bytes for each image file.
"""

import os
import pickle
import tempfile
import threading
import zlib
from contextlib import suppress

from ...io.urls import Url
from .ranges import Held

_MAX_BYTES = 4 << 30


class _Spool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._descriptor, self._size = -1, 0
        self._places: dict[Url, tuple[int, int]] = {}  # each one's length and offset

    def remember(self, url: Url, held: Held) -> None:
        """Keep those parts of a shard, if the disk has room."""
        if url in self._places or self._size > _MAX_BYTES:
            return
        data = zlib.compress(pickle.dumps(held), 1)
        with self._lock, suppress(OSError):
            if self._descriptor < 0:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
            if os.pwrite(self._descriptor, data, self._size) == len(data):
                self._places[url] = len(data), self._size
                self._size += len(data)

    def recall(self, url: Url) -> Held:
        """Return the parts that were kept of a shard, if any."""
        place = self._places.get(url)
        return pickle.loads(zlib.decompress(os.pread(self._descriptor, *place))) if place else []


_spool = _Spool()
remember, recall = _spool.remember, _spool.recall
os.register_at_fork(after_in_child=_spool.reset)  # or parent and child would write over each other
