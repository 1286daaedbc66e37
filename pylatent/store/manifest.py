"""manifest.json: what a store holds, how it was made, and whether it is whole."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import xxhash

from ..common.accounting import Count
from ..errors import PylatentError, cause
from ..io.atomic import write_atomic
from .files import MANIFEST

FORMAT = "pylatent-store"
FORMAT_VERSION = 2

Columns = dict[str, dict[str, Any]]  # each one's dtype and the shape of a row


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
    # Version 1 lacks the next five.
    splits: NotRequired[list[str]]  # all that the source has
    ignored: NotRequired[dict[str, Count]]  # what the source holds that is not read, by reason
    metadata: NotRequired[Count | None]  # the files that gave labels or splits
    notes: NotRequired[list[str]]  # for a summary
    action_orders: NotRequired[dict[str, str]]  # by layout, where the user has stated one
    shares: dict[str, list[Any]]  # the failures that each rank left for the last one
    runs: list[dict[str, Any]]
    index_checksum: str
    checksum: str  # of all the rest


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest, and raise unless it is a store's of a known format version."""
    file = folder / MANIFEST
    if not file.is_file():
        problem = f"has no {MANIFEST}" if folder.exists() else "no such folder"
        raise PylatentError(f"{folder}: {problem}. Name a folder that extract wrote.")
    try:
        manifest: Manifest = json.loads(file.read_bytes())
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
        raise PylatentError(
            f"{folder}: has format version {manifest['format_version']}, but this pylatent knows "
            f"versions up to {FORMAT_VERSION}. Upgrade pylatent."
        )
    return manifest


def json_hash(members: Mapping[str, Any]) -> str:
    """Return the XXH3-128 of `members` as JSON with sorted keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(members, sort_keys=True).encode())


def is_intact(manifest: Manifest) -> bool:
    """Tell whether the manifest matches its own checksum."""
    return manifest["checksum"] == json_hash(manifest | {"checksum": ""})


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Replace the store's manifest atomically, with a new checksum."""
    manifest = manifest | {"checksum": json_hash(manifest | {"checksum": ""})}
    text = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
    # A file name that is not UTF-8 holds lone surrogates; this writes them as JSON escapes.
    write_atomic(folder / MANIFEST, text.encode(errors="backslashreplace"))
