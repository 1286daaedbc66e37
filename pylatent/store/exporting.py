"""`export`: a store in the layouts that other tools read."""

import os
import shutil
import zipfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np

from ..common.episodes import FRAME_FIRST, LAYOUTS, action_order_of, describe_action_order
from ..common.messages import log
from ..common.ragged import ragged_arrays
from ..common.rows import Arrays
from ..errors import PylatentError
from ..io.atomic import open_atomic, wrap_write_errors
from ..io.locations import Location, file_entry, locate, wrap_outages
from ..io.urls import Url
from .files import LITTER
from .reader import Store, open_store
from .remote.upload import UNFINISHED, leftovers, upload_folder
from .tables import write_npy, write_parquet

Name = str | os.PathLike[str] | Url


@wrap_outages()
def export(store: Store | Name, to: str, out: Name) -> None:
    """Write `store` as the format `to`. `out` is a new or empty folder; for parquet, a file.

    Either may be at a URL.
    """
    if to not in FORMATS:
        raise PylatentError(
            f"`to` is {to!r}, which export does not know. Choose from: {', '.join(FORMATS)}."
        )
    store = store if isinstance(store, Store) else open_store(store)
    path, source = locate(out), store.manifest["source"]["path"]
    if to == "parquet" and str(out).endswith("/"):  # a folder, though it may not exist yet
        path /= "latents.parquet"
    if source and to != "parquet" and _is_inside(path, source):
        raise PylatentError(
            f"{path}: is inside the store's source, where its files would pass for inputs. "
            "Set `out` to a folder elsewhere."
        )
    with wrap_write_errors(path), wrap_outages(), TemporaryDirectory(prefix="pylatent-") as scratch:
        if isinstance(store.path, Url) and not store.cache:  # so each shard is downloaded once
            store = Store(store.path, store.version, Path(scratch, "cache"))
        FORMATS[to](store, path, Path(scratch, "export"))
        _warn_of_actions(store, to, path)


def _is_inside(path: Location, source: str) -> bool:
    if isinstance(path, Url):
        return f"{path}/".startswith(f"{source.rstrip('/')}/")
    return path.resolve().is_relative_to(source)


def _warn_of_actions(store: Store, to: str, path: Location) -> None:
    if store.has_episodes and to == "npz":
        layouts, given = store.layouts(), store.manifest.get("action_orders", {})
        if {action_order_of(name, given) for name in layouts} != {FRAME_FIRST}:
            order = describe_action_order(layouts, given)
            log.warning("%s: has the actions as they were saved. Their order is %s.", path, order)


def _to_folder(
    write: Callable[[Store, Path], None], store: Store, folder: Location, scratch: Path
) -> None:
    if file_entry(folder) if isinstance(folder, Url) else folder.is_file():
        raise PylatentError(f"{folder}: is a file. Set `out` to a new or empty folder.")
    if isinstance(folder, Url):
        leftovers(folder)  # before the work, as well as after it
        with wrap_write_errors(scratch):
            _to_folder(write, store, scratch, scratch)
        return upload_folder(scratch, folder)
    staging = folder / UNFINISHED
    if others := {entry.name for entry in folder.glob("*")} - {UNFINISHED, *LITTER}:
        raise PylatentError(f"{folder}: holds {min(others)}. Set `out` to a new or empty folder.")
    store.check()
    try:
        # Moved into place at the end, so that half an export never passes for a whole one.
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        write(store, staging)
        for entry in sorted(staging.iterdir()):
            entry.rename(folder / entry.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return None


def _to_parquet(store: Store, file: Location, scratch: Path) -> None:
    if _is_folder(file):
        file /= "latents.parquet"
    if file_entry(file):
        raise PylatentError(f"{file}: exists. Set `out` to a new file.")
    store.check()
    local = file if isinstance(file, Path) else scratch
    local.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(local) as opened:
        write_parquet(store, opened)
    if isinstance(file, Url):
        file.upload(local)


def _is_folder(path: Location) -> bool:
    if isinstance(path, Path):
        return path.is_dir()
    return "/" not in path.text.partition("://")[2] or bool(path.contents(below=False))


def _write_npy(store: Store, folder: Path) -> None:
    def create(name: str) -> IO[bytes]:
        (file := folder / name).parent.mkdir(exist_ok=True)
        return file.open("xb")

    write_npy(store, create)


def _write_npz(store: Store, folder: Path) -> None:
    if store.has_episodes:
        _write_episodes(store, folder)
    else:
        with zipfile.ZipFile(folder / "latents.npz", "x") as archive:
            write_npy(store, partial(archive.open, mode="w", force_zip64=True))


def _write_episodes(store: Store, folder: Path) -> None:
    """Write an .npz for each episode, and init_z.npz with the latents of their first frames."""
    starts = store.episode_starts
    for episode, (start, stop) in zip(store.read_episodes(), pairwise(starts), strict=True):
        relative = Path(episode.path)
        if relative.is_absolute() or ".." in relative.parts:
            raise PylatentError(
                f"{store.path}: the episode path {relative} leads out of the folder. Extract again."
            )
        common = {own: name for name, own in LAYOUTS[episode.layout].side_arrays.items()}
        arrays = dict(episode.latents)
        for name in store.label_fields:
            arrays[name] = np.asarray(store[name][start:stop], str if store[name].is_text else None)
        for own in sorted(episode.side_arrays, key=lambda name: name not in common):
            name = common.get(own, own)
            while name in arrays:
                name = f"side_{name}"
            arrays[name] = episode.side_arrays[own]
        is_named = relative.suffix.lower() == ".npz"
        _save(folder / "episodes" / (relative if is_named else f"{relative}.npz"), arrays)
    firsts, arrays = starts[:-1][np.diff(starts) > 0], {}
    for field in store.fields:
        name, values = f"{field}s", store[field].take(firsts)
        is_ragged = values.dtype.hasobject
        arrays |= ragged_arrays(f"ragged/{name}", values) if is_ragged else {name: values}
    _save(folder / "init_z.npz", arrays)


def _save(file: Path, arrays: Arrays) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Not np.savez, which adds .npz to .NPZ and takes an array named "file" for its own argument.
    with zipfile.ZipFile(file, "x", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


# Each takes the store, where to write it, and a local path to build it at if that is a URL.
FORMATS: dict[str, Callable[[Store, Location, Path], None]] = {
    "npz": partial(_to_folder, _write_npz),
    "npy": partial(_to_folder, _write_npy),
    "parquet": _to_parquet,
}
