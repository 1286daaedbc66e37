"""manifest.json: what a store holds, how it was made, and whether it is whole."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import xxhash

from ..common.accounting import Count
from ..errors import PylatentError, cause
from ..io.locations import Location, read_file, write_file
from .files import MANIFEST

FORMAT = "pylatent-store"
FORMAT_VERSION = 2
_RUNS_KEPT = 256

Columns = dict[str, dict[str, Any]]  # each one's dtype and the shape of a row
# Labels that decoding gives: the image's height and width, and where its resized copy was cropped.
CROP_COLUMNS: Columns = {
    "original_size": {"dtype": "int64", "shape": [2]},
    "crop_top_left": {"dtype": "int64", "shape": [2]},
}


class Manifest(TypedDict):
    """The contents of manifest.json. docs/store.md describes each key."""

    format: str
    format_version: int
    complete: bool
    rows: int
    inputs: int
    episodes: int
    fields: Columns
    label_fields: Columns
    classes: list[str]
    source: dict[str, Any]  # its path, its format, and the options that opened it
    model: dict[str, Any]  # the name and options that loaded it
    recipe: dict[str, Any]  # all that decides the values; rows of two recipes are never mixed
    failures: dict[str, str]  # by relative path, or for one row of an input by `path:row`
    # Format version 1 lacks the next nine.
    splits: NotRequired[list[str]]  # all that the source has
    ignored: NotRequired[dict[str, Count]]  # what the source holds that is not read, by reason
    metadata: NotRequired[Count | None]  # the files that gave labels or splits
    notes: NotRequired[list[str]]  # for a summary
    action_orders: NotRequired[dict[str, str]]  # by layout, where the user has stated one
    store_id: NotRequired[str]  # random, and the same in all versions of one store
    version: NotRequired[int]  # the commit's number; for an unfinished job, the one that it wants
    oldest_version: NotRequired[int]  # no version before this one is kept
    attempt: NotRequired[int]  # of an unfinished job: above 0 for an overwrite
    runs: list[dict[str, Any]]
    index_checksum: str
    checksum: str  # of all the rest


class NewerFormat(PylatentError):
    """A later release of pylatent wrote the store."""


def usual_values(columns: Columns) -> int:
    """Return how many values a row has, in all. With buckets, few rows have more."""
    shapes: list[list[int]] = [x.get("usual_shape") or x["shape"] for x in columns.values()]
    return sum(map(math.prod, shapes))


def read_manifest(folder: Location, name: str = MANIFEST) -> Manifest:
    """Read a manifest's file."""
    if (data := read_file(folder / name)) is None:
        is_missing = isinstance(folder, Path) and not folder.exists()
        problem = "no such folder" if is_missing else f"has no {name}"
        raise PylatentError(f"{folder}: {problem}. Name a folder that extract wrote.")
    return parse_manifest(data, folder / name)


def parse_manifest(data: bytes, file: Location) -> Manifest:
    """Return a manifest, or raise unless it is a store's of a known format version."""
    try:
        manifest: Manifest = json.loads(data)
        if manifest["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        newer = manifest["format_version"] > FORMAT_VERSION
        if not newer and (missing := Manifest.__required_keys__ - manifest.keys()):
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    except (ValueError, KeyError, TypeError) as error:
        raise PylatentError(
            f"{file}: is not the manifest of a pylatent store ({cause(error)}). "
            "Use another folder; or, if this is a store, delete that file and extract again."
        ) from error
    if newer:
        raise NewerFormat(
            f"{file}: has format version {manifest['format_version']}, but this pylatent knows "
            f"versions up to {FORMAT_VERSION}. Upgrade pylatent."
        )
    return manifest


def json_hash(members: Mapping[str, Any]) -> str:
    """Return the XXH3-128 of `members` as JSON with sorted keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(members, sort_keys=True).encode())


def is_intact(manifest: Manifest) -> bool:
    """Tell whether the manifest matches its own checksum."""
    return manifest["checksum"] == json_hash(manifest | {"checksum": ""})


def same_store(first: Manifest, second: Manifest) -> bool:
    """Tell whether two manifests differ in nothing but their runs."""
    blank = {"runs": [], "checksum": ""}
    return json_hash({**first, **blank}) == json_hash({**second, **blank})


def with_runs(manifest: Manifest, runs: Iterable[dict[str, Any]]) -> Manifest:
    """Return the manifest with more runs. One that it has already is replaced."""
    by_id = {run.get("id") or json_hash(run): run for run in (*manifest["runs"], *runs)}
    longer = manifest.copy()
    longer["runs"] = list(by_id.values())[-_RUNS_KEPT:]
    return longer


def with_last_run(manifest: Manifest, run: dict[str, Any]) -> Manifest:
    """Return the manifest with this run at the end, even if it had the run before others."""
    shorter = manifest.copy()
    shorter["runs"] = [other for other in manifest["runs"] if other.get("id") != run["id"]]
    return with_runs(shorter, [run])


def as_bytes(manifest: Manifest) -> bytes:
    """Return the manifest as JSON, with a new checksum."""
    manifest = manifest | {"checksum": json_hash(manifest | {"checksum": ""})}
    text = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
    # A file name that is not UTF-8 holds lone surrogates; this writes them as JSON escapes.
    return text.encode(errors="backslashreplace")


def write_manifest(folder: Location, manifest: Manifest, name: str = MANIFEST) -> None:
    """Replace a manifest's file atomically."""
    write_file(folder / name, [as_bytes(manifest)])
