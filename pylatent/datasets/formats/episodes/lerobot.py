"""LeRobot datasets, of versions 2.0 to 3.0."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ....common import accounting
from ....common.accounting import Tally, tally_of
from ....common.rows import Array, Arrays, Int64s, Kind
from ....errors import PylatentError, import_extra
from ....io.files import File, SharedFile, Stamp
from ....io.remote import AnyPath
from ....io.text import decoded
from ...cache import Cache
from ...cameras import camera_inputs, choose_cameras
from ...dataset import Dataset
from ...encoded import in_chunks
from ...format import Format, Options
from ...gather import InputTable
from ...input import Chunk, Column, Input, Read, in_runs
from ...listing import kinds
from ...listing.files import Listing
from ...listing.splits import select_splits, split_parts
from .frames import Recording, open_video, stacked
from .lerobot_metadata import INFO, MAX_METADATA_BYTES, Clip, Entry, Metadata
from .videos import TIMESTAMP

_COLUMNS = TIMESTAMP | {"task": Column("str")}


class _Shared(NamedTuple):
    """What all of a dataset's episodes need."""

    root: AnyPath
    fps: float
    images: tuple[str, ...]  # every feature that is an image
    cameras: list[str]  # those chosen
    in_tables: list[str]  # the others that are columns
    tasks: dict[int, str]
    tasks_hash: bytes


class _Episode(Input):
    """One camera's frames of an episode. Its version covers all the chosen cameras."""

    kind = Kind.EPISODE

    def __init__(self, shared: _Shared, entry: Entry, name: str, path: str, camera: str) -> None:
        clips = [entry.clips[x] for x in shared.cameras if x in entry.clips]
        # Made here, since only these keep their listed versions on the way to another machine.
        self._videos = {clip.path: shared.root / clip.path for clip in clips}
        files = shared.root / entry.table, *self._videos.values()
        super().__init__(SharedFile(f"episode {entry.number} of {shared.root}", *files), path)
        self._shared, self._entry, self._name, self._camera = shared, entry, name, camera
        self._place = ascii((entry.length, shared.fps, [clip.start for clip in clips])).encode()

    @property
    def rows(self) -> int:
        return self._entry.length

    @property
    def layout(self) -> str:
        return "lerobot"

    @contextmanager
    def open(self, cache: Cache | None = None) -> Iterator[Read]:
        def read_images(rows: Int64s, to_end: bool) -> Iterator[Chunk]:
            with File(self.file.path).wrap_errors():
                images = _tables().read_images(self.file.path, self._camera, steps.rows[rows])
                yield from in_chunks(rows, images, None)

        def read_video(rows: Int64s, to_end: bool) -> Iterator[Chunk]:
            unit = float(video.tick_seconds)
            ticks = video.start + times[rows] / unit
            # Times in float32 drift late in a long file, so the nearest frame counts.
            frames = (video.frame_at(x, 0.5 / self._shared.fps / unit) for x in ticks.tolist())
            with video_file.wrap_errors():
                yield from in_runs(rows, stacked(map(video.to_rgb, frames)))

        with self.file.held(), ExitStack() as stack:
            steps = self._steps()
            if clip := self._entry.clips.get(self._camera):
                video_file, times = Recording(self._videos[clip.path]), self._times(steps, clip)
                video = stack.enter_context(open_video(video_file, in_order=cache is None))
            yield read_video if clip else read_images

    def columns(self, rows: Int64s) -> Arrays:
        arrays, tasks = self._steps().arrays, self._shared.tasks
        numbers = arrays["task_index"].ravel()[rows].tolist() if "task_index" in arrays else None
        if unknown := set(numbers or ()) - tasks.keys():
            raise self.file.error(f"has the task {min(unknown)}, which meta lacks. Add it there.")
        texts = [""] * len(rows) if numbers is None else [tasks[number] for number in numbers]
        return {"timestamp": _seconds(arrays)[rows], "task": np.array(texts, object)}

    def side_arrays(self) -> Arrays:
        return {name: x for name, x in self._steps().arrays.items() if name != "timestamp"}

    def unread(self) -> Tally:
        images = tally_of(accounting.OTHER_IMAGE, self._named(self._shared.in_tables))
        return images | tally_of(accounting.OTHER_ARRAY, self._named(self._steps().others))

    def stamp(self) -> Stamp:
        return self.file.stamp().salted(self._place)

    def content_hash(self) -> int:
        return self.file.content_hash() ^ xxhash.xxh3_64_intdigest(self._place) >> 1

    def listed_labels(self) -> list[bytes]:
        return [self._shared.tasks_hash]

    def _named(self, columns: Sequence[str]) -> list[str]:
        return [f"{self._name}/{column}" for column in columns]

    def _times(self, steps: Any, clip: Clip) -> Array:
        """Return where its rows are in the video. Each must have a frame of its own."""
        seconds, fps = _seconds(steps.arrays), self._shared.fps
        if not (np.isfinite(seconds).all() and (np.diff(np.round(seconds * fps)) > 0).all()):
            problem = f"timestamps that do not advance by a frame at {fps:g} fps"
        elif (clip.start + seconds > clip.end - 0.5 / fps).any():
            problem = f"more rows than it has frames in {clip.path}"
        else:
            return clip.start + seconds
        raise self.file.error(
            f"has {problem}. Correct {self._entry.table}, or `exclude='{self._name}'`."
        )

    def _steps(self) -> Any:
        with self.file.pinned(), File(self.file.path).wrap_errors():
            steps = _tables().read_steps(self.file.path, self._shared.images, self._entry.number)
            if "timestamp" in steps.others:
                raise ValueError("some of its timestamps are missing")
        if len(steps.rows) != self.rows:
            raise self.file.error(
                f"has {len(steps.rows):,} rows in {self._entry.table}, but the metadata says "
                f"{self.rows:,}. Restore the one that is wrong, or `exclude='{self._name}'`."
            )
        return steps


def _seconds(arrays: Arrays) -> Array:
    return arrays["timestamp"].ravel().astype(np.float64)


def _tables() -> Any:
    return import_extra(f"{__package__}.lerobot_tables", "video")


def _roots(listing: Listing, paths: list[str]) -> list[str]:
    """Return the datasets' folders, each empty or with a slash at its end."""

    def is_lerobots(file: AnyPath) -> bool:
        with suppress(OSError, ValueError, TypeError):  # a damaged one is named when it is opened
            if file.stat().st_size <= MAX_METADATA_BYTES:
                return "codebase_version" in json.loads(decoded(file.read_bytes()))
        return True

    infos = (path for path in paths if f"/{path}".endswith(f"/{INFO}"))
    return [path.removesuffix(INFO) for path in infos if is_lerobots(listing.root / path)]


def _find(listing: Listing, options: Options) -> list[str]:
    roots = tuple(_roots(listing, listing.with_suffix("info.json")))
    return [path for path in listing.paths if path.startswith(roots)] if roots else []


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    _tables()
    for path in paths:  # until an episode is found to use it
        is_data = kinds.kind_by_name(path) in (kinds.IMAGE, *kinds.DATA)
        reason = accounting.UNLISTED if is_data else accounting.NOT_IMAGE
        listing.reasons[path] = accounting.METADATA if "/meta/" in f"/{path}" else reason
    inputs, splits, cameras = list[Input](), dict[str, None](), list[str]()
    for prefix in _roots(listing, paths):
        own = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        metadata = Metadata(root := listing.root / prefix, own)
        chosen = choose_cameras(root, metadata.cameras, options.key)
        if set(chosen) != set(cameras := cameras or chosen):
            raise PylatentError(
                f"{root}: has the cameras {', '.join(chosen)}, but another dataset here has "
                f"{', '.join(cameras)}. Name those that all have with `key`."
            )
        splits |= dict.fromkeys(split_parts(name)[0] for name in metadata.splits)
        inputs += _episodes(listing, prefix, metadata, cameras, options.split)
    return Dataset(
        listing.source,
        InputTable(inputs),
        label_columns=_COLUMNS,
        splits=list(splits),
        recipe={"cameras": cameras},
    )


def _episodes(
    listing: Listing, prefix: str, metadata: Metadata, cameras: list[str], split: str | None
) -> Iterator[Input]:
    """Yield the inputs of one dataset, and note what becomes of each of its files."""
    root, tasks = listing.root / prefix, metadata.tasks()
    others = [n for n, x in metadata.images.items() if x["dtype"] == "image" and n not in cameras]
    digest = xxhash.xxh3_64_digest(ascii(tasks).encode())
    shared = _Shared(root, metadata.fps, tuple(metadata.images), cameras, others, tasks, digest)
    entries = {entry.number: entry for entry in metadata.episodes()}
    splits = {
        split_parts(name)[0]: [number for number in entries if number in numbers]
        for name, numbers in metadata.splits.items()
    }
    chosen, read = set(select_splits(root, list(entries), splits, split)), list[str]()
    for entry in entries.values():
        name = f"{prefix}episode_{entry.number:06}"
        used = [entry.table, *(x.path for camera, x in entry.clips.items() if camera in cameras)]
        used = [prefix + path for path in used]
        listing.mark_ignored(
            accounting.OTHER_IMAGE, (prefix + x.path for x in entry.clips.values())
        )
        if entry.number not in chosen:
            listing.mark_ignored(accounting.OTHER_SPLIT, used)
        elif any(map(listing.excludes, (name, *used))):
            listing.mark_ignored(accounting.LINKED, used)
            accounting.add(listing.unlisted, accounting.EXCLUDED, name)
        else:
            read += used
            yield from camera_inputs(name, cameras, partial(_Episode, shared, entry, name))
    listing.mark_ignored(accounting.LINKED, read)


LEROBOT = Format(
    "lerobot", "a LeRobot dataset", _find, _open, ("key",), is_distinct=True, lists_its_files=True
)
