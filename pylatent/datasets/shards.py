"""What all formats share whose files hold many encoded images."""

import io
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Self

import numpy as np

from ..cores import on_every_core
from ..errors import PylatentError
from ..fitting import Fitting, Frames
from ..rows import Int64s
from . import gathering
from .base import CLASS_COLUMN, Dataset, Input, OnBadRow, ReadFrames, ReadRows
from .decoding import MAX_FILE_BYTES, BadImage, decode
from .files import Listing
from .gathering import Cache
from .options import Ambiguous, Options
from .packed import is_gzipped, open_unpacked
from .splits import by_split, choose

# Encoded bytes that are held at once.
_BYTES_AT_ONCE = 64 << 20


class Shard(Input):
    format: str
    frames_per_read = 128
    is_labelled = False  # set for all inputs of a dataset alike
    turns_upright = True

    def __init__(self, file: Path, path: str, options: Options) -> None:
        super().__init__(file, path)
        self.options = options

    @property
    @abstractmethod
    def extents(self) -> Int64s:
        """Each row's offset and length in the unpacked file."""

    @abstractmethod
    def starts_with_a_label(self) -> bool:
        """From the first sample alone."""

    @abstractmethod
    def image_in(self, row: int, data: bytes) -> bytes:
        """The encoded image in the bytes of a row's extent."""

    @classmethod
    def open_all(cls, listing: Listing, paths: list[str], options: Options) -> Dataset:
        splits = by_split(paths := listing.and_broken_links(paths))
        chosen = choose(listing.source, paths, splits, options.split)
        inputs = {path: cls(listing.root / path, path, options) for path in chosen}
        groups = [chosen, *by_split(chosen).values()]
        is_labelled = any(cls._has_labels([inputs[path] for path in group]) for group in groups)
        if options.label_key and not is_labelled:
            raise Ambiguous(f"{listing.source}: has no {options.label_key}. Check --label-key.")
        for one in inputs.values():
            one.is_labelled = is_labelled
        dataset = Dataset(listing.source, cls.format, list(inputs.values()))
        dataset.splits, dataset.label_columns = list(splits), CLASS_COLUMN if is_labelled else {}
        return dataset

    @classmethod
    def _has_labels(cls, inputs: Sequence[Self]) -> bool:
        for one in inputs:
            try:
                one.watch()
                with one.naming_the_file():
                    if one.starts_with_a_label():
                        return True
                if not one.options.label_key:
                    break
            except Ambiguous:
                raise
            except PylatentError:  # it fails in its turn
                continue
        return False

    @property
    def rows(self) -> int:
        return len(self.extents)

    @property
    def layout(self) -> str:
        return self.format

    def check(self, fitting: Fitting) -> None:
        if fitting.channels not in (None, 1, 3):
            raise self.refusal(f"holds images, but the model takes {fitting.channels} channels.")

    @contextmanager
    def _open(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadFrames]:
        with self._open_rows(fitting, on_bad_row) as read:
            yield lambda start, stop: read(np.arange(start, stop), False)

    @contextmanager
    def _open_rows(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadRows]:
        with self.naming_the_file():
            _ = self.extents
            stream = open_unpacked(self.file)
        with stream:
            yield lambda rows, _: self._frames(stream, rows, fitting, on_bad_row)

    def at_random(self, fitting: Fitting, cache: Cache) -> ReadRows | None:
        """A plain file needs nothing more. A gzipped one is kept inflated, but not decoded."""
        with self.naming_the_file():
            size = int(self.extents.sum(1).max())
            if not is_gzipped(self.file) or size > gathering.CACHE_BYTES:
                return None

            def inflate() -> bytes:
                with open_unpacked(self.file) as stream:
                    return stream.read(size)

            data = cache.get(self, size, inflate)
        return lambda rows, _: self._frames(io.BytesIO(data), rows, fitting, None)

    def encoded(self, stream: IO[bytes], rows: Int64s) -> Iterator[list[tuple[int, bytes]]]:
        """Those rows' bytes, a bounded number at a time."""
        some, held = [], 0
        for row, (offset, size) in zip(rows.tolist(), self.extents[rows].tolist(), strict=True):
            if size > MAX_FILE_BYTES:
                raise self.refusal("holds an image that is over the limit of 1 GiB. Remove that.")
            with self.naming_the_file():
                if size:
                    stream.seek(offset)
                some.append((row, stream.read(size)))
            if (held := held + size) > _BYTES_AT_ONCE:
                yield some
                some, held = [], 0
        yield some

    def _frames(
        self, stream: IO[bytes], rows: Int64s, fitting: Fitting, on_bad_row: OnBadRow | None
    ) -> Frames:
        def decoded(item: tuple[int, bytes]) -> Frames | str:
            try:
                data = self.image_in(*item)
                return decode(data, fitting, self.options.pixel_range, self.turns_upright)
            except BadImage as error:
                return f"{self.file}:{self.names_at(np.array(item[:1]))[0]}: {error}"

        results = [
            one for some in self.encoded(stream, rows) for one in on_every_core(decoded, some)
        ]
        shapes = dict.fromkeys(one.shape for one in results if not isinstance(one, str))
        if len(shapes) > 1:
            first, second, *_ = shapes
            raise self.refusal(f"has images of {first} and of {second}. Give a --size.")
        shape = next(iter(shapes), fitting.shape_of((1, 1, 3)))
        frames = np.zeros((len(rows), *shape), fitting.dtype_of(np.uint8, False, self.max_value))
        for row, frame, result in zip(rows.tolist(), frames, results, strict=True):
            if not isinstance(result, str):
                frame[...] = result
            elif on_bad_row:
                on_bad_row(row, result)
            else:
                raise PylatentError(result)
        return frames
