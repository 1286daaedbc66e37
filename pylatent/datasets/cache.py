"""The files that a dataset keeps unpacked or mapped, for reading rows in any order."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

# Room for all of dSprites, SVHN or ImageNet 32.
CACHE_BYTES = 4 << 30
# Each map holds a file open, so it counts as this share of the cache.
_MAPS = 128


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's has one lock for all instances, so inputs would download one at a time."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


class Cache:
    """The files that were unpacked or mapped last. It has no lock, so a fork cannot hang on it."""

    def __init__(self) -> None:
        self._entries: dict[object, tuple[Any, int]] = {}  # the least recently used first

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def has_room_for(self, size: int) -> bool:
        """Return whether something of that many bytes can be kept at all."""
        return 0 < size <= CACHE_BYTES

    def mapped(self, key: object, map_file: Callable[[], T]) -> T:
        """Return a file's memory map, which is made if it is not kept."""
        return self.get(key, CACHE_BYTES // _MAPS + 1, map_file)

    def get(self, key: object, size: int, load: Callable[[], T]) -> T:
        """Return what `load` gives, after evicting what is needed to keep its `size` bytes."""
        entry = self._entries.pop(key, None)
        if entry is None:
            held = list(self._entries.copy().items())
            excess = size + sum(taken for _, (_, taken) in held) - CACHE_BYTES
            while excess > 0 and held:
                oldest, (_, taken) = held.pop(0)
                self._entries.pop(oldest, None)
                excess -= taken
            entry = load(), size
        self._entries[key] = entry
        value: T = entry[0]
        return value
