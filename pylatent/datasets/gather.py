"""Reading and decoding rows in any order, from inputs that are best read forwards."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import NamedTuple, TypeVar, cast

import numpy as np

from ..common.rows import Arrays, Int64s, Kind, by_owner, grouped, occurrences, row_id
from ..common.threads import parallel_map, usable_threads
from ..common.widening import join_widened
from ..errors import Ambiguous, PylatentError
from ..images.batch import Encoded, decode_batch, interleaved, other_shape
from ..images.crops import Crops
from ..images.files import fetch_files
from ..images.fit import Fitting, Frames
from ..images.pixels import mask_error
from ..io.concurrency import concurrently
from ..io.remote import RemotePath
from ..io.spool import FILES_AHEAD
from .cache import Cache
from .input import Chunk, Input

T = TypeVar("T", bound=Input)


class Fitted(NamedTuple):
    """A chunk's frames, and by row number the images that failed or that have further frames."""

    frames: Frames  # of the rows that did not fail
    errors: dict[int, PylatentError]
    animated: list[int]
    original_sizes: Int64s  # of each of the chunk's rows, or one for all
    versions: Int64s = np.empty((0, 4), np.int64)  # of each of the chunk's rows, for Kind.FILES


def decode_chunk(
    source: Input, chunk: Chunk, fitting: Fitting, crops: Crops | None = None
) -> Fitted:
    """Decode and fit a chunk. Each bad image gets an error that names it; a bad array raises."""
    if isinstance(chunk.images, Encoded):
        frames, errors, animated, versions, sizes = decode_batch(chunk.images, fitting, crops)
        rows = chunk.rows.tolist()
        named = {rows[at]: _named(source, rows[at], error) for at, error in errors.items()}
        return Fitted(frames, named, [rows[at] for at in animated], sizes, versions)
    try:
        frames = fitting.apply(chunk.images, chunk.max_value, crops)
        return Fitted(frames, {}, [], np.array(chunk.images.shape[1:3]))
    except ValueError as error:
        remedy = "Save the frames that way" if source.layout else "Check `layout` and `fit`"
        shape = chunk.images.shape
        problem = str(error).replace(str(shape), str((source.rows, *shape[1:])))  # not the chunk's
        raise source.file.error(f"{problem}. {remedy}, or use another model.") from None


def of_one_shape(chunk: Chunk, fitting: Fitting) -> Iterable[Chunk]:
    """Split a chunk into parts whose rows come to one shape, which buckets decide by image."""
    return chunk.split(1) if fitting.buckets and isinstance(chunk.images, Encoded) else [chunk]


def _named(source: Input, row: int, error: Exception) -> PylatentError:
    return error if isinstance(error, PylatentError) else row_error(source, row, str(error))


def row_error(source: Input, row: int, problem: str) -> PylatentError:
    """Return an error that names one row by its file, and by its name in that file."""
    if source.kind == Kind.FILES:
        return source.part(row).file.error(problem)
    return PylatentError(f"{row_id(str(source.file), source.names(np.array([row]))[0])}: {problem}")


def read_frames(
    source: Input,
    rows: Int64s,
    fitting: Fitting,
    to_end: bool = False,
    cache: Cache | None = None,
    crops: Crops | None = None,
) -> Generator[Frames, None, None]:
    """Yield increasing rows of an input as fitted frames. A bad image raises."""
    with source.open(cache) as read:
        parts = (of_one_shape(whole, fitting) for whole in read(rows, to_end))
        for chunk in chain.from_iterable(parts):
            own = crops and crops.take(rows.searchsorted(chunk.rows))
            frames, errors, *_ = decode_chunk(source, chunk, fitting, own)
            if errors:
                raise errors[min(errors)]
            yield frames


def refuse_masks(inputs: Iterable[T], find_masks: Callable[[T], Iterable[bool | None]]) -> None:
    """Raise if the sampled pixels are all 0 and 1. One mask among photos is no such sign.

    `find_masks` gives, for each sample of an input, whether it is a mask, or None if it is unclear.
    """
    masks = []
    for source in inputs:
        with suppress(PylatentError):  # it fails when it is read
            for is_mask in find_masks(source):
                if is_mask is False:
                    return
                if is_mask:
                    masks.append(source)
    if masks:
        raise Ambiguous(f"{masks[0].file}: {mask_error()}")


class InputTable:
    """A source's inputs laid end to end, so that each row has one number."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self.cache = Cache()
        self._columns: Arrays | None = None

    @cached_property
    def starts(self) -> Int64s:
        """Each input's first row, then the number of rows."""
        remote = [x for x in self.inputs if x.is_slow_to_count and x.file.is_remote]
        concurrently(attrgetter("rows"), remote, FILES_AHEAD // 2)
        return np.cumsum([0, *(source.rows for source in self.inputs)])

    def by_input(self, numbers: Int64s) -> list[tuple[Input, Int64s, Int64s]]:
        """Group rows by their input: that input, their positions, and their numbers in it."""
        return [(self.inputs[n], at, rows) for n, at, rows in by_owner(numbers, self.starts)]

    def columns(self) -> Arrays:
        """Return every row of the dataset's columns, which are read once."""
        if self._columns is None:
            parts = [source.columns(np.arange(source.rows)) for source in self.inputs]
            self._columns = join_widened(parts, np.diff(self.starts).tolist()) if parts else {}
        return self._columns

    @cached_property
    def labels(self) -> Int64s:
        """Every row's class, read without the captions."""
        if self._columns:
            return self._columns["labels"]
        return np.concatenate([source.labels(np.arange(source.rows)) for source in self.inputs])

    def gather(
        self, numbers: Int64s, fitting: Fitting, keep: bool, crops: Crops | None = None
    ) -> Frames:
        """Return at least one row. With `keep`, what had to be unpacked is cached."""
        if self._has_only_files:
            return self._gather_files(numbers, fitting, crops)
        if not crops or not (repeats := occurrences(numbers)).any():
            return self._gather_by_input(numbers, fitting, keep, crops)
        # Each copy of a row has its own crop.
        rounds = [at for _, at in grouped(repeats)]
        parts = [self._gather_by_input(numbers[at], fitting, keep, crops.take(at)) for at in rounds]
        return np.concatenate(parts)[np.argsort(np.concatenate(rounds))]

    @cached_property
    def _has_only_files(self) -> bool:
        return all(x.kind == Kind.FILES and x.file_at(0) is not None for x in self.inputs)

    def _gather_files(self, numbers: Int64s, fitting: Fitting, crops: Crops | None) -> Frames:
        """Decode image files straight into the batch, in one call whichever groups they are in."""
        owners = self.starts.searchsorted(numbers, "right") - 1
        sources = [self.inputs[owner] for owner in owners.tolist()]
        rows = (numbers - self.starts[owners]).tolist()
        paths = [source.file_at(row) or "" for source, row in zip(sources, rows, strict=True)]
        data: Sequence[bytes | str | Exception] = cast(list[str], paths)
        if isinstance(paths[0], RemotePath):
            data, _ = fetch_files(cast(list[RemotePath], paths))
        frames, errors, *_ = decode_batch(Encoded(data, sources[0].pixel_range), fitting, crops)
        if errors:
            at = min(errors, key=numbers.__getitem__)
            raise _named(sources[at], rows[at], errors[at])
        return frames

    def _gather_by_input(
        self, numbers: Int64s, fitting: Fitting, keep: bool, crops: Crops | None
    ) -> Frames:
        distinct, firsts, copies = np.unique(numbers, return_index=True, return_inverse=True)
        made: list[Frames] = []  # by whichever thread first learns the frames' shape
        making = threading.Lock()

        def fill(group: tuple[Input, Int64s, Int64s]) -> None:
            source, positions, rows = group
            # Reading all of an input wastes nothing, so it need not be kept.
            is_cached = keep and (len(rows) < source.rows or source in self.cache)
            done = 0
            cache, own = self.cache if is_cached else None, crops and crops.take(firsts[positions])
            for frames in read_frames(source, rows, fitting, True, cache, own):
                with making:
                    if not made:
                        made.append(np.empty((len(numbers), *frames.shape[1:]), frames.dtype))
                if frames.shape[1:] != made[0].shape[1:]:
                    problem = other_shape(frames.shape[1:], made[0].shape[1:])
                    raise row_error(source, int(rows[done]), problem)
                made[0][firsts[positions[done : done + len(frames)]]] = interleaved(frames)
                done += len(frames)

        groups = self.by_input(distinct)
        if len(groups) >= usable_threads():
            parallel_map(fill, groups)
        else:  # each spreads its own work over the cores
            for group in groups:
                fill(group)
        if len(distinct) < len(numbers):
            repeats = np.flatnonzero(firsts[copies] != np.arange(len(numbers)))
            made[0][repeats] = made[0][firsts[copies[repeats]]]
        return made[0]
