"""`export`: a store in the layouts that other tools read."""

import os
import tempfile
from pathlib import Path

import numpy as np

from ..errors import PylatentError, cause
from .reader import Store, open_store
from .tensors import Arrays


def export(store: Store | str | os.PathLike[str], to: str, out: str | os.PathLike[str]) -> None:
    """Write `store` as the format `to` into `out`, a new or empty folder."""
    if to not in FORMATS:
        raise PylatentError(f"cannot export to {to!r}. Choose from: {', '.join(FORMATS)}.")
    store = store if isinstance(store, Store) else open_store(store)
    folder = Path(out).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PylatentError(f"{folder}: is in use. Give --out a new or empty folder.")
    store.check()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Moved into place at the end, so that half an export never passes for a whole one.
        with tempfile.TemporaryDirectory(prefix="unfinished-export-", dir=folder) as staging:
            FORMATS[to](store, Path(staging))
            for entry in sorted(Path(staging).iterdir()):
                entry.rename(folder / entry.name)
    except OSError as error:
        raise PylatentError(
            f"{folder}: cannot be written ({cause(error)}). Mend that and export again."
        ) from error


def _write_npz(store: Store, folder: Path) -> None:
    """zhoubin's layout."""
    for number in range(len(store.episodes)):
        episode = store.episode(number)
        relative = Path(episode.path)
        if relative.is_absolute() or ".." in relative.parts:
            raise PylatentError(
                f"{store.path}: the episode path {relative} leads out of the folder. Extract again."
            )
        names = (*store.fields, "actions", "rewards", "dones")
        _save(folder / "episodes" / relative, {n: episode[n] for n in names if n in episode})
    starts = store.episode_starts
    firsts = starts[:-1][np.diff(starts) > 0]
    _save(folder / "init_z.npz", {f"{field}s": store[field][firsts] for field in store.fields})


def _save(file: Path, arrays: Arrays) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("xb") as opened:  # given a name, NumPy would add .npz to .NPZ
        np.savez_compressed(opened, **arrays)  # type: ignore[arg-type]


FORMATS = {"npz": _write_npz}
