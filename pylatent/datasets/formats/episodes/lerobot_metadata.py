"""The folder `meta` of a LeRobot dataset: its cameras, its tasks, and where each episode is."""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ....errors import Ambiguous, PylatentError, cause, import_extra
from ....io.files import File
from ....io.remote import AnyPath
from ....io.text import decoded

INFO = "meta/info.json"
MAX_METADATA_BYTES = 1 << 30
_VERSIONS = "v2.0", "v2.1", "v3.0"
_FIELD = re.compile(r"\{(\w+)(?::(0?\d{0,2}d))?\}")
_EPISODE_TABLE = re.compile(r"meta/episodes/[^/]+/[^/]+\.parquet")


class Clip(NamedTuple):
    """Where a camera's frames of one episode are."""

    path: str
    start: float  # in seconds
    end: float  # where another episode's frames start


class Entry(NamedTuple):
    """An episode. Its paths are relative to the dataset."""

    number: int
    length: int
    table: str
    clips: dict[str, Clip]  # by camera, for those that are stored as video


class Metadata:
    """A dataset's metadata. `paths` are the files that the dataset has."""

    def __init__(self, root: AnyPath, paths: Sequence[str]) -> None:
        self._root, self._paths = root, paths
        with _reading(root / INFO) as file:
            self._info = info = json.loads(decoded(file.read_bytes()))
            if (version := info["codebase_version"]) not in _VERSIONS:
                raise Ambiguous(f"is of LeRobot {version}. Convert it to {' or '.join(_VERSIONS)}.")
            self._is_version_3, self.fps = version == "v3.0", float(info["fps"])
            if not 0 < self.fps < math.inf:
                raise ValueError(f"its fps is {self.fps}")
            features = info["features"].items()
            self.images = {name: x for name, x in features if x["dtype"] in ("image", "video")}
            self.cameras = [name for name, x in self.images.items() if not _is_depth(x)]
            self.splits = {name: _span(x) for name, x in (info.get("splits") or {}).items()}

    def tasks(self) -> dict[int, str]:
        """Return each task's text, by its number."""
        name = "meta/tasks.parquet" if self._is_version_3 else "meta/tasks.jsonl"
        with _reading(self._root / name) as file:
            rows = _records(file)
            # pandas saves the text as the table's index, which may have no name.
            is_named = not self._is_version_3 or all("task" in row for row in rows)
            key = "task" if is_named else "__index_level_0__"
            return {int(row["task_index"]): str(row[key] or "") for row in rows}

    def episodes(self) -> list[Entry]:
        """Return the episodes that it lists, in order."""
        names = list(filter(_EPISODE_TABLE.fullmatch, self._paths)) if self._is_version_3 else []
        if self._is_version_3 and not names:
            raise File(self._root / "meta/episodes").error("is missing or empty. Restore it.")
        entries: dict[int, Entry] = {}
        for name in names or ["meta/episodes.jsonl"]:
            with _reading(self._root / name) as file:
                for entry in map(self._entry, _records(file)):
                    if entries.setdefault(entry.number, entry) != entry:
                        raise ValueError(f"it lists episode {entry.number} twice")
        if isinstance(total := self._info.get("total_episodes"), int) and total > len(entries):
            raise File(self._root / INFO).error(
                f"counts {total:,} episodes, but the metadata lists {len(entries):,}. Restore the "
                "rest of the list, or correct total_episodes."
            )
        _extend_clips(entries.values())
        return sorted(entries.values(), key=lambda entry: entry.number)

    def _entry(self, row: Mapping[str, Any]) -> Entry:
        number, clips = int(row["episode_index"]), {}

        def fields(prefix: str) -> dict[str, Any]:
            if self._is_version_3:
                return {
                    name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")
                }
            chunk = number // int(self._info.get("chunks_size", 1000))
            return {"episode_chunk": chunk, "episode_index": number}

        for name in (name for name, x in self.images.items() if x["dtype"] == "video"):
            path = self._path("video_path", fields(f"videos/{name}") | {"video_key": name})
            start = row[f"videos/{name}/from_timestamp"] if self._is_version_3 else 0
            clips[name] = Clip(path, float(start), float(row.get(f"videos/{name}/to_timestamp", 0)))
        if (length := int(row["length"])) not in range(1 << 31):
            raise ValueError(f"episode {number} has the length {length}")
        return Entry(number, length, self._path("data_path", fields("data")), clips)

    def _path(self, key: str, fields: Mapping[str, Any]) -> str:
        """Fill in a template. `str.format` would let it read attributes, or ask for any width."""

        def value(match: re.Match[str]) -> str:
            return format(fields[match[1]], match[2] or "") if match[1] in fields else match[0]

        path = _FIELD.sub(value, template := str(self._info.get(key))).removeprefix("./")
        if re.search(r"[{}\\\0]", path) or {"", ".", ".."} & set(path.split("/")):
            raise File(self._root / INFO).error(
                f"its {key} {template!r} gives {path!r}. Make it a path inside the dataset, whose "
                f"only fields are {', '.join(fields)}."
            )
        return path


def _extend_clips(entries: Iterable[Entry]) -> None:
    """Let each clip reach to the next in its file. lerobot ignores its end, which may be early."""
    clips = [(clip, camera, x.clips) for x in entries for camera, clip in x.clips.items()]
    later: dict[str, float] = {}
    for clip, camera, own in sorted(clips, key=lambda item: -item[0].start):
        end = later.get(clip.path, math.inf)
        own[camera] = clip._replace(end=max(clip.end, end))
        later[clip.path] = clip.start


def _span(text: str) -> range:
    start, stop = text.split(":")
    return range(int(start or 0), int(stop or sys.maxsize))


def _is_depth(feature: Mapping[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


@contextmanager
def _reading(path: AnyPath) -> Iterator[AnyPath]:
    with (file := File(path)).pinned():
        if path.stat().st_size > MAX_METADATA_BYTES:
            raise file.error("is over the limit of 1 GiB for metadata. Split the dataset.")
        try:
            yield path
        except PylatentError:
            raise
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else cause(error)
            raise file.error(f"is damaged ({problem}). Correct it, or restore it.") from None


def _records(file: AnyPath) -> list[dict[str, Any]]:
    if file.suffix == ".jsonl":
        lines = decoded(file.read_bytes()).split("\n")
        return [json.loads(line) for line in lines if line.strip()]
    with file.open("rb") as opened:
        table = import_extra("pyarrow.parquet", "video").ParquetFile(opened)
        names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
        return list(table.read(names, use_threads=False).to_pylist())
