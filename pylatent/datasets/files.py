"""Listing a source's files."""

from collections.abc import Iterator
from pathlib import Path

from ..rows import natural_order


def list_files(source: Path) -> dict[str, Path]:
    """Files by relative path, in source order. A single file goes by its name."""
    if not source.is_dir():
        return {source.name: source}
    files = {file.relative_to(source).as_posix(): file for file in _walk(source)}
    return {path: files[path] for path in sorted(files, key=natural_order)}


def _walk(root: Path) -> Iterator[Path]:
    """Each folder once, however many links lead to it, and under its real name if it has one."""
    folders, links = [root], list[Path]()
    seen = set[Path]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        if folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        for entry in sorted(folder.iterdir()):
            # Hidden names cover macOS's ._* companions and .ipynb_checkpoints.
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
                continue
            if entry.is_dir():
                (links if entry.is_symlink() else folders).append(entry)
            else:
                yield entry
