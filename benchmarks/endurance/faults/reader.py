"""A reader that keeps looking at a store, and raises if it sees anything but a whole state."""

import pickle
import random
import re
from dataclasses import dataclass

import pylatent
from pylatent.store import Store

from .source import State, read_state

_KEPT_READERS = 8
_NEVER_FINISHED = re.compile("is unfinished|no such folder|has no manifest")
_REMOVED = "rows of that version were removed"


class Violation(Exception):
    """The store, or a job, has broken a promise."""


@dataclass
class _Held:
    """A version as it was opened."""

    state: State
    pickled: bytes
    stores: list[Store]  # the first has read all its rows, and the others none yet
    may_be_removed: bool


class Reader:
    """Opens the newest version, and reads earlier ones that it has kept or pickled."""

    def __init__(self, out: str, seed: int) -> None:
        self._out, self._draws = out, random.Random(seed)
        self._allowed: list[set[State]] = []  # oldest first; those of one set are in no order
        self._held: list[_Held] = []
        self._may_remove = False
        self.reads = 0

    def allow(self, states: set[State], may_remove: bool) -> None:
        """Note that jobs are about to store these states, and whether they may drop old rows."""
        self._allowed.append(states)
        self._may_remove |= may_remove
        for held in self._held:
            held.may_be_removed |= may_remove

    def settle(self) -> None:
        """Note that no job is unfinished, so only a later one may remove the newest version."""
        self._may_remove = False
        self._held.pop()
        self.newest()

    def look(self) -> None:
        """Read the newest version, and one that was opened before."""
        self.newest()
        if self._held:
            self._read_again(self._draws.choice(self._held))

    def newest(self) -> State | None:
        """Return the newest version's rows, or None if no job has finished yet."""
        try:
            store = pylatent.open_store(self._out)
            pickled, state = pickle.dumps(store), read_state(store)
        except pylatent.PylatentError as error:
            if self._may_remove and _REMOVED in str(error):
                return self.newest()
            if not self._held and _NEVER_FINISHED.search(str(error)):
                return None
            raise Violation(f"the newest version cannot be read: {error}") from error
        self.reads += 1
        while self._allowed and state not in self._allowed[0]:  # the store never goes back
            del self._allowed[0]
        if not self._allowed:
            raise Violation(f"the newest version is no state of the source: {state}")
        if not self._held or self._held[-1].pickled != pickled:
            self._hold(_Held(state, pickled, [store], self._may_remove))
        return state

    def _hold(self, held: _Held) -> None:
        self._held = [*self._held[1 - _KEPT_READERS :], held]
        try:
            held.stores += [pickle.loads(held.pickled) for _ in range(2)]
        except pylatent.PylatentError as error:
            self._check_error(held, error)

    def _read_again(self, held: _Held) -> None:
        try:
            if self._draws.random() < 0.5:
                store = pickle.loads(held.pickled)
            else:
                # An unread one is saved until its version is old, when its shards may have moved.
                store = (
                    held.stores[0] if held is self._held[-1] else self._draws.choice(held.stores)
                )
            state = read_state(store)
        except pylatent.PylatentError as error:
            self._check_error(held, error)
        else:
            if state != held.state:
                raise Violation(f"a reader of {held.state} now sees {state}")
        self.reads += 1

    @staticmethod
    def _check_error(held: _Held, error: pylatent.PylatentError) -> None:
        if not (held.may_be_removed and _REMOVED in str(error)):
            raise Violation(f"a reader has lost its version: {error}") from error
