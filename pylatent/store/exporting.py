"""`export`: a store in the layouts that other tools read."""

import os
import shutil
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ..common.episodes import FRAME_FIRST, LAYOUTS, action_order_of, describe_action_order
from ..common.messages import log
from ..common.rows import Arrays
from ..errors import PylatentError
from ..io.atomic import open_atomic, wrap_write_errors
from ..io.files import local_path
from .files import LITTER
from .reader import Store, open_store
from .tables import write_npy, write_parquet

_STAGING = "pylatent-unfinished-export"


def export(store: Store | str | os.PathLike[str], to: str, out: str | os.PathLike[str]) -> None:
    """Write `store` as the format `to`. `out` is a new or empty folder; for parquet, a file."""
    if to not in FORMATS:
        raise PylatentError(
            f"`to` is {to!r}, which export does not know. Choose from: {', '.join(FORMATS)}."
        )
    store = store if isinstance(store, Store) else open_store(store)
    path, source = local_path(out), store.manifest["source"]["path"]
    if source and to != "parquet" and path.resolve().is_relative_to(source):
        raise PylatentError(
            f"{path}: is inside the store's source, where its files would pass for inputs. "
            "Set `out` to a folder elsewhere."
        )
    with wrap_write_errors(path):
        FORMATS[to](store, path)
    if store.has_episodes and to != "npz":
        log.warning("%s: has no actions or other side arrays. Export to npz for those.", path)
    elif store.has_episodes:
        layouts, given = store.layouts(), store.manifest.get("action_orders", {})
        if {action_order_of(name, given) for name in layouts} != {FRAME_FIRST}:
            order = describe_action_order(layouts, given)
            log.warning("%s: has the actions as they were saved. Their order is %s.", path, order)


def _to_folder(write: Callable[[Store, Path], None], store: Store, folder: Path) -> None:
    staging = folder / _STAGING
    if folder.is_file():
        raise PylatentError(f"{folder}: is a file. Set `out` to a new or empty folder.")
    if others := {entry.name for entry in folder.glob("*")} - {_STAGING, *LITTER}:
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


def _to_parquet(store: Store, file: Path) -> None:
    if file.is_dir():
        file /= "latents.parquet"
    if file.exists():
        raise PylatentError(f"{file}: exists. Set `out` to a new file.")
    store.check()
    file.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(file) as opened:
        write_parquet(store, opened)


def _write_npy(store: Store, folder: Path) -> None:
    write_npy(store, lambda name: (folder / name).open("xb"))


def _write_npz(store: Store, folder: Path) -> None:
    if store.has_episodes:
        _write_episodes(store, folder)
    else:
        with zipfile.ZipFile(folder / "latents.npz", "x") as archive:
            write_npy(store, partial(archive.open, mode="w", force_zip64=True))


def _write_episodes(store: Store, folder: Path) -> None:
    """Write an .npz for each episode, and init_z.npz with the latents of their first frames."""
    for number in range(len(store.episodes)):
        episode = store.episode(number)
        relative = Path(episode.path)
        if relative.is_absolute() or ".." in relative.parts:
            raise PylatentError(
                f"{store.path}: the episode path {relative} leads out of the folder. Extract again."
            )
        common = {own: name for name, own in LAYOUTS[episode.layout].side_arrays.items()}
        arrays = dict(episode.latents)
        for own in sorted(episode.side_arrays, key=lambda name: name not in common):
            name = common.get(own, own)
            while name in arrays:
                name = f"side_{name}"
            arrays[name] = episode.side_arrays[own]
        _save(folder / "episodes" / relative, arrays)
    starts = store.episode_starts
    firsts = starts[:-1][np.diff(starts) > 0]
    _save(folder / "init_z.npz", {f"{field}s": store[field][firsts] for field in store.fields})


def _save(file: Path, arrays: Arrays) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Not np.savez, which adds .npz to .NPZ and takes an array named "file" for its own argument.
    with zipfile.ZipFile(file, "x", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


FORMATS: dict[str, Callable[[Store, Path], None]] = {
    "npz": partial(_to_folder, _write_npz),
    "npy": partial(_to_folder, _write_npy),
    "parquet": _to_parquet,
}
